"""What a script had from its former launcher, where the command line does not say which that was."""

from __future__ import annotations

import ast
import contextlib
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace

from dlaunch.launcher.config import mpi_library
from dlaunch.launcher.config.program import Program
from dlaunch.launcher.config.rank_aliases import OPEN_MPI
from dlaunch.launcher.config.request import LaunchRequest

_SPELLINGS = ("--local-rank", "--local_rank")  # torch's, and DeepSpeed's and that of torch 1
# Other ways to the local rank, as a script names them.
_SOURCES = (
    "LOCAL_RANK",
    "LOCALID",
    "LOCALRANKID",
    "get_local_rank",
    "node_local_rank",
    "local_process_index",
)
_IMPORT = re.compile(
    rb"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+import[ \t(]+|import[ \t]+)([\w., \t]*)", re.MULTILINE
)
_MOST_BYTES = 1 << 20
_WORDS_READ = 6
_NAMES_PMI = re.compile(rb"""PMI_(FD|["'])""")
_NAMES_RANK = re.compile(rb"""["']RANK["']""")
_SETS_RANK = re.compile(rb"""["']RANK["']\]\s*=[^=]""")


def local_rank_flag(request: LaunchRequest, program: Program) -> str:
    """The one by which each rank is told its local rank. Empty for none."""
    if request.local_rank_flag is not None or not request.pass_local_rank:
        return request.local_rank_flag or ""
    declared = {word for call in _declarations(_parsed(_texts(program))) for word in _spellings(call)}
    return next((word for word in _SPELLINGS if word in declared), _SPELLINGS[0])


def with_local_rank(program: Program, flag: str, local_rank: int) -> Program:
    if not flag:
        return program
    arguments = list(program.arguments)
    runs_bundle = not program.is_python and os.path.basename(program.target).startswith("python")
    arguments.insert(int(runs_bundle), f"{flag}={local_rank}")
    return replace(program, arguments=arguments)


def with_mpirun(aliases: tuple[str, ...], programs: list[Program], env: Mapping[str, str]) -> tuple[str, ...]:
    """Adds Open MPI's names for a rank's place, if the ranks may have nothing else to go by."""
    if OPEN_MPI in aliases:
        return aliases
    # There is no seeing into a program, or into what a shell script runs.
    for program in programs:
        if not program.is_python or mpi_library.is_open_mpi(program, env) or _is_for_mpirun(_texts(program)):
            return (*aliases, OPEN_MPI)
    return aliases


def may_unset_pmi(program: Program, env: Mapping[str, str]) -> bool:
    """Is it for MPICH, and may run a child alone by taking PMI_FD away? PMIX_RANK would make that fail."""
    if program.is_python:
        return mpi_library.is_mpich(program, env) and bool(_NAMES_PMI.search(_command_text(program)))
    text = _command_text(program)
    return b"libmpi.so.40" not in text and (b"libmpi.so.12" in text or bool(_NAMES_PMI.search(text)))


def may_run_mpirun(program: Program) -> bool:
    return any(map(_command_text(program).__contains__, (b"mpirun", b"mpiexec")))


def _command_text(program: Program) -> bytes:
    """Its first words, and what can be read of the files that they run."""
    words = program.words[:_WORDS_READ]
    return b"\0".join([*map(os.fsencode, words), *(_texts(program) if program.is_python else _read(words))])


def _is_for_mpirun(texts: list[bytes]) -> bool:
    """One that knows torchrun's variables too is left to go by those."""
    text = b"".join(texts)
    return b"OMPI_COMM_WORLD_" in text and bool(_SETS_RANK.search(text) or not _NAMES_RANK.search(text))


def deepspeed_env_files() -> list[str]:
    name = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
    paths = (os.path.abspath(os.path.join(folder, name)) for folder in (os.path.expanduser("~"), os.curdir))
    return [path for path in dict.fromkeys(paths) if os.path.isfile(path)]


def hints(request: LaunchRequest, program: Program, env: Mapping[str, str]) -> Iterator[str]:
    """Lines for the user. A line with Accelerate's or DeepSpeed's own flags has settled all this."""
    if request.local_rank_flag is not None:
        return
    texts = _texts(program)
    if not request.pass_local_rank and (flag := _expected_flag(program, texts)):
        yield (
            f"{program.target} expects {flag} and does not read LOCAL_RANK. To have it passed, as "
            "torch.distributed.launch does, add --pass-local-rank before the script."
        )
    if request.nproc is None and not request.error_files and "ACCELERATE_MIXED_PRECISION" not in env:
        home = env.get("HF_HOME") or os.path.join(env.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
        path = os.path.expanduser(os.path.join(home, "accelerate", "default_config.yaml"))
        if os.path.isfile(path) and _imports(texts) & {"accelerate", "transformers", "trl"}:
            yield f"Accelerate's default configuration is not read. To use it, add --config_file {path}"
    is_spread = request.max_nodes > 1 and not request.error_files
    if is_spread and (paths := deepspeed_env_files()) and uses_deepspeed(request):
        yield f"{paths[-1]} is read only beside a flag of deepspeed's; add --num_nodes {request.max_nodes}"


def uses_deepspeed(request: LaunchRequest) -> bool:
    """By its arguments, which is how Transformers is told to, or by its imports."""
    if any(word.startswith("--deepspeed") for word in request.command[1:]):
        return True
    programs = [Program("module" if request.module else "script", word, []) for word in request.command[:1]]
    return any("deepspeed" in imports(program) for program in programs)


def imports(program: Program) -> set[str]:
    return _imports(_texts(program))


def _texts(program: Program) -> list[bytes]:
    """Of the program, and of its imports from its folder. Every launch reads them, so none is parsed."""
    texts = _read(program.sources())
    stems = [os.path.join(program.folder, *name.split(".")) for name in _imports(texts)]
    return texts + _read([stem + end for stem in stems for end in (".py", "/__init__.py")])


def _read(paths: list[str]) -> list[bytes]:
    texts = []
    for path in filter(os.path.isfile, paths):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            texts.append(file.read(_MOST_BYTES))
    return texts


def _imports(texts: list[bytes]) -> set[str]:
    """With their parents, and with the imported names that may be modules."""
    found = set()
    for package, names in (match for text in texts for match in _IMPORT.findall(text)):
        for name in filter(None, map(bytes.split, names.split(b","))):
            parts = (package + b"." + name[0]).decode().strip(".").split(".")
            found |= {".".join(parts[: end + 1]) for end in range(len(parts))}
    return found - {""}


def _parsed(texts: list[bytes]) -> list[ast.AST]:
    """Empty unless one of them may declare the flag."""
    nodes: list[ast.AST] = []
    if any(word.encode() in text for text in texts for word in _SPELLINGS):
        for text in (text for text in texts if re.search(rb"(?i)local.?(rank|id|process)", text)):
            with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the ranks will show them
                nodes += ast.walk(ast.parse(text))
    return nodes


def _declarations(nodes: list[ast.AST]) -> list[ast.Call]:
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    declaring = ("add_argument", "add_option", "option")
    return [call for call in calls if getattr(call.func, "attr", "") in declaring and _spellings(call)]


def _spellings(call: ast.Call) -> list[str]:
    return [
        str(word.value) for word in call.args if isinstance(word, ast.Constant) and word.value in _SPELLINGS
    ]


def _expected_flag(program: Program, texts: list[bytes]) -> str:
    """Many scripts declare it only to let an old launcher pass it, and find the number elsewhere."""
    nodes = _parsed(texts)
    if not (calls := _declarations(nodes)) or any(word.startswith(_SPELLINGS) for word in program.arguments):
        return ""
    settings = {each.arg: getattr(each.value, "value", None) for each in calls[0].keywords}
    name = settings.get("dest") or "local_rank"
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    names = {node.attr for node in attributes} | {node.id for node in nodes if isinstance(node, ast.Name)}
    stored = {id(node.slice) for node in nodes if isinstance(node, ast.Subscript) and _is_stored(node)}
    words = [node.value for node in nodes if isinstance(node, ast.Constant) and id(node) not in stored]
    names |= {word for word in words if isinstance(word, str) and word.isidentifier()}
    is_found_elsewhere = any(each.endswith(_SOURCES) for each in names) or any(
        node.attr == name and _is_stored(node) and getattr(node.value, "id", "") != "self"
        for node in attributes
    )
    is_needed = settings.get("required") is True or (name in names and not is_found_elsewhere)
    return _spellings(calls[0])[0] if is_needed else ""


def _is_stored(node: ast.Attribute | ast.Subscript) -> bool:
    return isinstance(node.ctx, ast.Store)
