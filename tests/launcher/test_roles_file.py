"""The file of --roles, and the options that go with it."""

import subprocess
import sys

import pytest

from dlaunch.launcher import codec
from dlaunch.launcher.cli import run, run_command
from dlaunch.launcher.config.configure import configure
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.config.role import RoleSpec
from dlaunch.launcher.config.roles.file import read_roles
from dlaunch.launcher.control.selection import Selection
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.rank_names import RankNames

WHOLE = """\
# Grüße
[trainer]
command = ["train.py", "--name", "a b"]
nproc = 6

[rollout]
command = "-m http.server 'a b'"
nodes = 1
device = "cpu"
env = { A = "b=c", N = 4 }
python = "python3"
preload = ["numpy", "torch"]
service = true
wait_for_port = true
restart = "rank"
"""
EXPECTED = (
    RoleSpec("trainer", ("train.py", "--name", "a b"), nproc=6),
    RoleSpec(
        "rollout",
        ("-m", "http.server", "a b"),
        1,
        1,
        "cpu",
        ("A=b=c", "N=4"),
        "python3",
        "numpy,torch",
        True,
        True,
        "rank",
    ),
)
ROLE = '[a]\ncommand = ["train.py"]\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    return tmp_path


def configured(folder, content, **options):
    (folder / "job.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return configure(LaunchRequest(roles_file="job.toml", roles=read_roles("job.toml"), **options))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_editors_save_it(folder, encoding, newline):
    (folder / "job.toml").write_text(WHOLE.strip(), encoding, newline=newline)
    assert read_roles("job.toml") == EXPECTED
    request = LaunchRequest(roles=EXPECTED)
    assert codec.loads(LaunchRequest, codec.dumps(request)) == request, "as it travels over ssh"


MISTAKES = [
    ("", "it has no role"),
    ('command = ["train.py"]', "command goes into a role's table"),
    ("[a]\nnproc = 2", "a.command is missing"),
    (ROLE + "nprocs = 2", "a.nprocs is not a key of a role; did you mean nproc?"),
    (ROLE + "wait-for-port = true", "did you mean wait_for_port?"),
    (ROLE + "replicas = 2", "did you mean nproc?"),
    ('[roles.trainer]\ncommand = ["train.py"]', "if it is a role, call its table [trainer]"),
    (ROLE + 'nproc = "2"', "a.nproc takes a whole number from 1 to 1024, without quotes, not '2'"),
    (ROLE + "nproc = true", "a.nproc takes a whole number"),
    (ROLE + "nodes = 0", "a.nodes takes a whole number"),
    (ROLE + "nodes = 2", "a.nodes is 2, but the job has 1 node"),
    (ROLE + 'service = "yes"', "a.service takes true or false"),
    (ROLE + "service = true", "a.service: every role is a service"),
    (ROLE + 'restart = "always"', 'a.restart takes "job" or "rank", not \'always\''),
    (ROLE + 'device = "cuda"', "a.device takes"),
    (ROLE + 'device = "gpu"', "a.device: "),
    (ROLE + 'env = { RANK = "1" }', "a.env takes no RANK"),
    (ROLE + "env = { LR = 0.10 }", "put the value of LR in quotes"),
    (ROLE + 'python = "./absent"', "a.python: cannot find the interpreter ./absent"),
    (ROLE + 'preload = "a-b"', "a.preload: "),
    ('[a]\ncommand = ["train.py", "--lr", 0.1]', "a.command takes a list of words, each in quotes"),
    ("[a]\ncommand = []", "a.command takes a list"),
    ('[a]\ncommand = ["trian.py"]', "a.command: cannot open the script trian.py"),
    ('[a]\ncommand = ["train.py --lr 1"]', "; in a list, each word has its own quotes"),
    ('[a]\ncommand = "A=1 train.py"', "; variables go into the role's env"),
    ('[a]\ncommand = "train.py >log"', "a.command takes one command, which no shell runs. For its >,"),
    ('[a]\ncommand = "train.py && true"', 'For its &&, write ["sh", "-c", "LINE"]'),
    (ROLE + 'env = { PATH = "bin:$PATH" }', "a.env takes values as they are, so $PATH would not be"),
    (ROLE + 'env = ["A=${A}:b"]', "$A would not be expanded"),
    ('[a]\ncommand = ["--nproc", "2", "train.py"]', "a.command begins with a script"),
    ('["a b"]\ncommand = ["train.py"]', "[a b]: a role's name is"),
    (ROLE + ROLE.replace("[a]", "[A]"), "would both be ROLE_ENDPOINTS_A"),
    (ROLE + ROLE, "line 3"),
    (ROLE.replace("[a]", "[roles.server]"), "if it is a role, call its table [server]"),
    (ROLE + "service = True", "service = True\nWrite true or false."),
    (ROLE + "device = cpu", "Text goes in double quotes."),
    (ROLE.replace('"', "\u201c"), "U+201C"),
    (WHOLE.encode("cp1252"), "line 1: this is not UTF-8"),
    ("".join(ROLE.replace("[a]", f"[a{n}]") for n in range(33)), "over the limit of 32"),
]


@pytest.mark.parametrize(("content", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_is_named_by_its_key(folder, content, message):
    with pytest.raises(RequestError, match=r"job\.toml") as refusal:
        configured(folder, content)
    assert message in str(refusal.value)


def test_no_node_is_left_without_a_role(folder):
    with pytest.raises(RequestError, match="nodes add up to 1, so some of the job's 2 would run nothing"):
        configured(folder, ROLE + "nodes = 1", nnodes=(2, 2), store="tcp://localhost:1")


def test_the_jobs_options_are_the_defaults_of_its_python_roles(folder):
    content = ROLE + '[b]\ncommand = ["true"]\n[c]\ncommand = ["train.py"]\npreload = "none"'
    a, b, c = configured(folder, content, preload="json").roles
    assert (a.preload.modules, b.preload.modules, c.preload.modules) == (["json"], [], [])


def test_an_option_for_python_reaches_each_script_and_is_never_ignored_in_silence(folder):
    program = '[b]\ncommand = ["true"]\n'
    mixed = program + f"[c]\ncommand = {[sys.executable, 'train.py']}"
    job = configured(folder, mixed, preload="json", stall_timeout=5, post_mortem=True)
    assert (job.roles[1].preload.modules, job.stall_timeout, job.hints) == (["json"], 5, ())
    job = configured(folder, program, preload="json", python=sys.executable)
    assert [hint.split()[1] for hint in job.hints] == ["--python", "--preload"]
    for content, options, message in (
        (program + ROLE + "service = true", {"stall_timeout": 5}, "--stall-timeout cannot see"),
        (program, {"post_mortem": True}, "--post-mortem cannot see"),
        (ROLE, {"env": ("ROLE_PORT=80",)}, "--env cannot set ROLE_PORT"),
    ):
        with pytest.raises(RequestError, match=message):
            configured(folder, content, **options)


def test_a_script_that_the_working_folder_lacks_is_found_beside_the_file(folder):
    (folder / "jobs").mkdir()
    for name in ("train.py", "serve.py"):
        (folder / "jobs" / name).touch()
    (folder / "jobs/job.toml").write_text(ROLE + '[b]\ncommand = ["serve.py"]')
    assert [role.command for role in read_roles("jobs/job.toml")] == [("train.py",), ("jobs/serve.py",)]


@pytest.mark.parametrize(
    ("command", "found"),
    [
        ("python3 -u serve.py serve.py", "python3 -u jobs/serve.py serve.py"),
        ("--no-python serve.py", "--no-python jobs/serve.py"),
        ("python -m serve.py", "python -m serve.py"),
        ("~/python3.9 ~/serve.py ~/serve.py", "{0}/python3.9 {0}/serve.py ~/serve.py"),
    ],
)
def test_a_script_is_found_behind_its_interpreter_and_in_the_home_folder(folder, monkeypatch, command, found):
    (jobs := folder / "jobs").mkdir()
    monkeypatch.setenv("HOME", str(jobs))
    for name in ("python3.9", "serve.py"):
        (jobs / name).touch()
    (jobs / "job.toml").write_text(f'[a]\ncommand = "{command}"')
    assert read_roles("jobs/job.toml")[0].command == tuple(found.format(jobs).split())


def test_a_command_in_one_string_has_the_words_that_a_shell_gives_it(folder):
    line = r"""train.py --lr 1 \
        a#b '#c' \#d e\ #f "g \
        h" 'i \
        j' 'k > l' "m;n" o\&p "q\\" r\
s # it's a comment; really"""
    (folder / "job.toml").write_text(f"[a]\ncommand = '''\n{line}\n'''")
    words = subprocess.check_output(["sh", "-c", rf"printf '%s\0' {line}"], text=True).split("\0")[:-1]
    assert list(read_roles("job.toml")[0].command) == words


def test_the_role_with_a_state_is_the_main_one_however_its_script_is_run(folder):
    (folder / "learn.py").write_text("import dlaunch\nstate = dlaunch.State({})")
    for command in (["learn.py"], ["-m", "learn"], [sys.executable, "-u", "learn.py"]):
        assert configured(folder, f"{ROLE}[b]\ncommand = {command}").roles[0].role == "b"


@pytest.mark.parametrize("line", ["train.py", "--nproc 2", "-m", "--no-python", "--nproc-per-node 2", "-n 2"])
def test_an_option_that_the_file_replaces_is_refused(line):
    words = ["--roles", "job.toml", *line.split()]
    with pytest.raises(Exception, match="--roles") as refusal:
        run_command(words).main(words, standalone_mode=False)
    assert refusal.typename == "UsageError"


def test_a_typed_script_outranks_the_variable(monkeypatch):
    monkeypatch.setenv("DLAUNCH_ROLES", "job.toml")
    monkeypatch.setattr(run, "run", lambda request, report: request.roles_file)
    for words, expected in ((["train.py"], None), (["-v"], "job.toml")):
        assert run_command(words).main(words, standalone_mode=False) == expected


def test_ranks_are_chosen_by_role():
    names = RankNames(((0, "trainer"), (4, "rollout")))
    for text, numbers in {"1-2": [1, 2], "rollout": [4, 5], "rollout:0,1,trainer:3": [3, 4, 5]}.items():
        assert Selection.parse(text).among(range(6), names, "j") == numbers
    for text, lacked in {"4": "rank 4", "rollout:1-2": "rollout rank 2", "critic": "role critic"}.items():
        with pytest.raises(
            RequestError, match=f"no {lacked}; it has trainer ranks 0-3 and rollout ranks 0-1"
        ):
            Selection.parse(text).among(range(6), names, "j")
