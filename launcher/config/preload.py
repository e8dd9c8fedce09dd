"""Chooses the modules to import once, before the ranks are forked."""

from __future__ import annotations

import ast
import contextlib
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.machinery import PathFinder

from dlaunch.launcher.child import system
from dlaunch.launcher.config import mpi_library
from dlaunch.launcher.config.program import Program
from dlaunch.launcher.errors import RequestError

# Safe to import before a fork, each with what a rank would soon import after it.
_SAFE = {
    "numpy": ["numpy"],
    "torch": ["torch"],
    "dlaunch": ["dlaunch", "dlaunch.collectives.world"],
    **{name: [name] for name in ("accelerate", "transformers", "jax")},
    **{name: [name] for name in ("lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics")},
}
# What a `State` imports for each preloaded package. Every restart would otherwise wait for these.
_STATE_ADAPTERS = {
    "dlaunch": "dlaunch.state.frameworks.numpy_values",
    "torch": "dlaunch.state.frameworks.torch_values",
}
# The other safe packages import whichever optional ones are installed. These are kept if that goes wrong.
_SELF_CONTAINED = ("numpy", "torch", "dlaunch")
# Parts of safe packages that import strangers or ask the driver for devices.
_UNSAFE_PARTS = (
    "torch.utils.tensorboard",
    "torch.utils.cpp_extension",
    "torch.onnx",
    "torch.testing._internal",
    "accelerate.test_utils",
    "transformers.testing_utils",
    "jax.experimental.jax2tf",
)
# Left to the rank, but they change nothing that the safe modules depend on. Each with the safe ones
# that it imports.
_PASSED_OVER: dict[str, list[str]] = {
    **{name: [] for name in ("mpi4py", "tqdm", "rich", "click", "typer", "absl", "yaml", "omegaconf")},
    **{name: [] for name in ("hydra", "wandb", "requests", "packaging", "typing_extensions", "psutil")},
    **{name: [] for name in ("PIL", "einops", "huggingface_hub", "safetensors", "tokenizers", "tiktoken")},
    **{name: ["numpy"] for name in ("scipy", "pandas", "matplotlib", "datasets", "evaluate")},
    **{name: ["torch"] for name in ("torchvision", "torchaudio", "timm", "peft")},
    **{name: ["jax"] for name in ("flax", "optax")},
}

# Allocators and run-time libraries, which LD_PRELOAD commonly holds. They do not ask for a rank.
_SAFE_LIBRARIES = (
    r"lib(tcmalloc|jemalloc|mimalloc|tbbmalloc|[gi]?omp5?\b|stdc\+\+|gcc_s|mkl_|[nr]ccl\.|mpi\.)"
)

_UCX_FILES = ("UCX_LOG", "UCX_STATS", "UCX_PROFILE", "UCX_MEMTRACK")

# Ranks' imports from these are learned, with whatever they import in turn.
_LEARNABLE = sorted({*_SAFE, "sympy", "mpmath"} - {"dlaunch"})
# When these load their native code makes no difference to the learnable ones.
KNOWN_PACKAGES = sorted({*_SAFE, *_PASSED_OVER, "jaxlib", "ml_dtypes"})
LEARNING_RULES = {"learnable": _LEARNABLE, "except": _UNSAFE_PARTS, "known": KNOWN_PACKAGES}


@dataclass
class Preload:
    modules: list[str] = field(default_factory=list)  # in order; "a:b" stands for `from a import b`
    auto: bool = True
    reason: str = ""  # why there is no more
    passed_over: dict[str, None] = field(default_factory=dict)  # an ordered set of packages
    learns: bool = False  # what the ranks import beyond `modules`
    # The fork server checks these, since only the ranks' interpreter can tell what a name resolves to.
    assumed: dict[str, int] = field(default_factory=dict)  # each package, with how many modules precede it
    starts_mpi: bool = False  # before any statement could choose another
    libraries: list[str] = field(default_factory=list)  # to load, but not to call
    scanned: str = ""  # the first file that was taken for a part of the `-m` module

    @property
    def packages(self) -> list[str]:
        return packages_of(self.modules)

    @property
    def fallback(self) -> list[str]:
        """The packages to go on with when another proves unsafe in this environment."""
        return list(_SELF_CONTAINED) if self.auto else []

    def add(self, *modules: str) -> None:
        self.modules = list(dict.fromkeys((*self.modules, *modules)))


def packages_of(modules: list[str]) -> list[str]:
    return list(dict.fromkeys(name.partition(":")[0].partition(".")[0] for name in modules))


def choose(
    setting: str, program: Program, *, forks_once: bool, env: Mapping[str, str] = os.environ
) -> Preload:
    """`forks_once`: one rank and one attempt, so nothing would be imported twice. `env` is the ranks'."""
    if setting == "none":
        return Preload(reason="--preload none")
    if not system.IS_LINUX:  # macOS's own libraries do not survive a fork
        if setting != "auto":
            raise RequestError("--preload needs Linux; leave it out, and the ranks start as fresh processes")
        return Preload(reason="it needs Linux")
    if setting != "auto":
        named = _named(setting, program)
        return Preload(auto=False, reason=unseen) if (unseen := _unseen_start(program, env)) else named
    if not program.is_python:
        return Preload(reason="the command is not a Python script")
    if forks_once:
        return Preload(reason="a single rank gains nothing")
    if unseen := _unseen_start(program, env):
        return Preload(reason=unseen)
    preload = Preload(reason="the script has nothing but imports", learns=True)
    for path in program.sources():
        if program.kind == "module":
            preload.scanned = preload.scanned or path
        if reason := _take_leading_imports(path, program.folder, preload):
            preload.reason = reason
            break
    preload.assumed = {name: count for name, count in preload.assumed.items() if count < len(preload.modules)}
    if "dlaunch" in preload.modules and any(map(mentions_state, program.sources())):
        adapters = [_STATE_ADAPTERS[package] for package in preload.packages if package in _STATE_ADAPTERS]
        preload.add("dlaunch.state", *adapters)
    # Loading it takes a rank as long as starting it. UCX opens the files of these settings as it loads.
    if preload.starts_mpi and not any(name.startswith(_UCX_FILES) for name in env):
        preload.libraries += filter(None, [mpi_library.bundled_mpich(program, env)])
    if preload.passed_over:
        preload.reason += f"; left to the ranks: {', '.join(preload.passed_over)}"
    return preload


def _unseen_start(program: Program, env: Mapping[str, str]) -> str:
    """What runs ahead of Python, where the fork server cannot see whether it reads the rank."""
    for library in re.findall(r"[^\s:]+", env.get("LD_PRELOAD", "")):
        if not re.match(_SAFE_LIBRARIES, os.path.basename(library)):
            return f"{library} is in LD_PRELOAD, and may read the rank as it is loaded"
    if program.python != sys.executable and _is_wrapper(program.python):
        return f"{program.python} is a wrapper around Python, and may read the rank"
    return ""


def _is_wrapper(python: str) -> bool:
    import mmap

    if os.path.basename(os.path.dirname(python)) == "shims":  # pyenv's or asdf's, which only pick a version
        return False
    try:
        with open(python, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(b"Py_BytesMain") < 0
    except (OSError, ValueError):
        return True


def _named(setting: str, program: Program) -> Preload:
    modules = setting.replace(",", " ").split()
    if not modules or not all(part.isidentifier() for name in modules for part in name.split(".")):
        raise RequestError(f"--preload takes auto, none, or modules such as numpy,torch; not {setting!r}")
    if not program.is_python:
        raise RequestError(f"--preload needs a Python script or module, but {program.target} is a program")
    return Preload(modules, auto=False, reason="named by --preload")


def _take_leading_imports(path: str, folder: str, preload: Preload) -> str:
    """Returns what stopped it, or nothing at the end of the file."""
    try:
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the ranks will show them
            tree = ast.parse(file.read())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return f"{path} cannot be parsed"
    for statement in tree.body[ast.get_docstring(tree) is not None :]:
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            return f"line {statement.lineno} of {path} is not an import"
        for module, names in _imported(statement):
            package = module.partition(".")[0]
            where = f"{module} on line {statement.lineno} of {path}"
            if not package or _is_own(package, folder):
                return f"{where} is the script's own, and could change how later imports behave"
            if package == "paddle":  # nor may torch overtake it: both bring their own CUDA libraries
                preload.add("numpy")
                return f"{where} reads its rank and its flags on import"
            known = package in _SAFE or package in _PASSED_OVER or package in sys.stdlib_module_names
            parts = (module, *(f"{module}.{name}" for name in names))
            if not known or any(part.startswith(_UNSAFE_PARTS) for part in parts):
                return f"{where} is not known to be safe"
            for name in (package, *_PASSED_OVER.get(package, ())):
                preload.assumed.setdefault(name, len(preload.modules))
            if package in _SAFE:
                preload.add(*_SAFE[package], module, *(f"{module}:{name}" for name in names))
            elif package in _PASSED_OVER:
                preload.add(*_PASSED_OVER[package])
                preload.passed_over[package] = None
                preload.starts_mpi |= "mpi4py.MPI" in parts
    return ""


def mentions_state(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return b"State(" in file.read()
    return False


def _imported(statement: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, list[str]]]:
    if isinstance(statement, ast.Import):
        yield from ((alias.name, []) for alias in statement.names)
    else:
        module = "." * statement.level + (statement.module or "")
        yield module, [alias.name for alias in statement.names if alias.name != "*"]


def _is_own(package: str, folder: str) -> bool:
    spec = PathFinder.find_spec(package, [folder])
    return spec is not None and spec.origin is not None  # a plain folder of that name shadows nothing
