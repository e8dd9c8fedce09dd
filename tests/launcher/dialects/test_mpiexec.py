"""What mpiexec's flags come to. tests/differential/test_mpiexec.py has the real ones beside them."""

import re
import shlex
import subprocess

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlaunch.launcher.cli import run, run_command
from dlaunch.launcher.cli.dialects import mpiexec
from dlaunch.launcher.config.hostfile import listed_hosts
from support import jobs
from support.tools import MPIEXEC


def translated(line):
    words = shlex.split(line)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "run", lambda request, report: request)
        return run_command(words).main(words, standalone_mode=False)


def placement(line):
    request = translated(f"{line} x.py")
    if not request.lists_hosts:
        return f"here:{request.nproc}"
    return " ".join(f"{host.name}:{host.slots}" for host in listed_hosts(request))


@pytest.fixture(autouse=True)
def _hostfile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hosts").write_text("a slots=4\nb slots=2\nc slots=2\n")
    (tmp_path / "twice").write_text("localhost\nlocalhost\n")


PLACEMENTS = {
    "-np 5 --hostfile hosts": "a:4 b:1",
    "-n 2 -machinefile hosts": "a:2",
    "-n 13 -f hosts": "a:8 b:3 c:2",
    "-np 13 -hostfile hosts --oversubscribe": "a:6 b:4 c:3",
    "-np 9 -hostfile hosts --map-by slot:OVERSUBSCRIBE": "a:5 b:2 c:2",
    "-np 7 -hostfile hosts --map-by node": "a:3 b:2 c:2",
    "-np 2 -hostfile hosts -bynode": "a:1 b:1",
    "-f hosts -ppn 3": "a:3 b:3 c:3",
    "-n 4 -f hosts -ppn 3": "a:3 b:1",
    "-hostfile hosts --map-by ppr:2:node": "a:2 b:2 c:2",
    "-hostfile hosts -pernode": "a:1 b:1 c:1",
    "-np 3 -hostfile hosts -H c,b:1": "c:2 b:1",
    "-H ./hosts": "a:4 b:2 c:2",
    "-np 3 -H a,a --host b": "a:2 b:1",
    "-n 3 -hosts a,b": "a:2 b:1",
    "-n 1 --hosts a,b": "a:1",
    "-n 6 --hosts a:2,b": "a:2 b:4",
    "-n 6 -hosts a:2,b": "a:4 b:2",
    "-n 4 --hosts a,b,spare --nnodes 2": "a:2 b:2 spare:2",
    "-np 2 -H localhost:4": "here:2",
    "-np 2 -H localhost,localhost": "here:2",
    "-H a:1,localhost,b:1,localhost:2": "a:1 localhost:3 b:1",
    "-n 2 -f twice": "here:2",
    "-n 2 --hosts localhost,localhost": "localhost:1 localhost:1",
    "-N 3": "here:3",
    "-n4 --oversubscribe": "here:4",
}


@pytest.mark.parametrize("line", PLACEMENTS)
def test_ranks_are_placed_as_mpiexec_places_them(line):
    assert placement(line) == PLACEMENTS[line]


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=5),
    st.integers(1, 60),
    st.sampled_from(["-l", "--oversubscribe", "--oversubscribe --map-by node"]),
)
def test_every_rank_has_a_host_and_slots_are_exceeded_only_when_all_are_full(slots, total, flags):
    hosts = ",".join(f"h{index}:{each}" for index, each in enumerate(slots))
    counts = [int(count) for count in re.findall(r":(\d+)", placement(f"-n {total} -H {hosts} {flags}"))]
    pairs = list(zip([*counts, *[0] * len(slots)], slots, strict=False))
    assert sum(counts) == total
    assert all(count >= each if total >= sum(slots) else count <= each for count, each in pairs)


def test_variables_are_given_in_every_form(monkeypatch, capsys):
    for name, value in {"HERE_1": "1", "HERE_2": "2", "NCCL_SOCKET_IFNAME": "ib0"}.items():
        monkeypatch.setenv(name, value)
    request = translated(
        "-env A mine -genv A all -genv B=b=c -genv C ' -1 ' -genv D '' -x 'HERE_*' -x NCCL_SOCKET_IFNAME "
        "-x UNSET -x MASTER_ADDR=a -x MASTER_PORT=7 -x WORLD_SIZE=2 --env E=e -genvlist HERE_1 x.py -genv F f"
    )
    assert dict(pair.split("=", 1) for pair in request.env) == {
        "A": "mine",
        "B": "b=c",
        "C": " -1 ",
        "D": "",
        "E": "e",
        "HERE_1": "1",
        "HERE_2": "2",
        "NCCL_SOCKET_IFNAME": "ib0",
    }
    assert (request.master_address, request.master_port) == ("a", 7)
    assert request.command == ("x.py", "-genv", "F", "f")
    assert re.findall(r"-x (\w+) is not needed", capsys.readouterr().err) == ["UNSET", "WORLD_SIZE"]


def test_the_settings_of_open_mpis_library_reach_the_ranks(capsys):
    request = translated("-n 2 --mca btl self,tcp --mca rmaps_base_x 1 --pmixmca psec native x.py")
    assert request.env == ("OMPI_MCA_btl=self,tcp", "PMIX_MCA_psec=native")
    assert "rmaps_base_x is not needed" in capsys.readouterr().err


@pytest.mark.parametrize(("line", "aliases"), [("-n 2", ("open-mpi",)), ("-n 2 -genv A a", ())])
def test_ranks_get_open_mpis_variables_unless_the_line_is_mpichs(line, aliases):
    assert translated(f"{line} x.py").rank_aliases == aliases


def test_open_mpis_settings_for_reaching_a_host_are_honoured():
    shell = translated("-mca plm_rsh_args '-p 12345' x.py").remote_shell
    assert (shell[0], *shell[-2:]) == ("ssh", "-p", "12345")
    assert translated("--mca plm_rsh_agent 'enter -q : ssh' x.py").remote_shell == ("enter", "-q")


@pytest.mark.parametrize("flag", mpiexec.DIALECT.flags, ids=lambda flag: flag.name)
def test_no_flag_is_dropped_in_silence(flag, capsys):
    value = {"host": "d", "hostfile": "hosts", "map-by": "node", "x": "A=1"}.get(flag.name, "1")
    base = {"n": "-l", "host": "-n 1", "hostfile": "-n 1", "oversubscribe": "-n 3"}.get(
        flag.name, "-n 3 -H a:4,b:4"
    )
    before = translated(f"{base} x.py")
    before = {**vars(before), "rank_aliases": None}
    for word in flag.spellings:
        words = " ".join([word, *[value] * (flag.takes_value + flag.takes_pair)])
        capsys.readouterr()
        try:
            request = translated(f"{base} {words} x.py")
        except click.UsageError as error:
            assert word in error.message or "slots" in error.message
        else:
            assert request.command == ("x.py",)
            assert {**vars(request), "rank_aliases": None} != before or word in capsys.readouterr().err, word


def test_the_flags_that_mpichs_help_lists_are_known():
    text = subprocess.run([*MPIEXEC, "-h"], capture_output=True, text=True, timeout=30).stdout
    listed = set(re.findall(r"^ {4}(-[\w-]+)", text, re.MULTILINE))
    known = {word for flag in mpiexec.DIALECT.flags for word in flag.spellings}
    assert len(listed) > 30 and listed - known <= {"-verbose", "-info"}


def programs(line):
    return [
        (each.count, " ".join(each.command), *each.env, each.folder) for each in translated(line).programs
    ]


def test_each_program_has_its_own_count_variables_and_folder(capsys):
    line = "-n 1 -x ALL=1 -env A a -wdir d x.py -n 5 : -genv G g -x B=b -np 2 -m y : -n3 -l -- z : 1"
    assert programs(line) == [(1, "x.py -n 5", "A=a", "d"), (2, "y", "B=b", ""), (3, "z : 1", "")]
    request = translated(line)
    assert (request.nproc, request.env, request.folder) == (6, ("ALL=1", "G=g"), "")
    assert [each.module for each in request.programs] == [False, True, False]
    assert "a ':' that no -n follows is passed to the program" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["--nproc 2 x.py : -n 2 y.py", "-n 2 x.py : y.py", "-n 2 x.py : --lr 1 :"])
def test_any_other_colon_is_an_argument(line, capsys):
    request = translated(line)
    assert (request.nproc, request.programs, request.command) == (2, (), tuple(line.split()[2:]))
    assert ("warning" in capsys.readouterr().err) == line.startswith("-n")


def test_programs_fill_the_hosts_in_turn_or_name_their_own():
    assert placement("-f hosts -n 1 y.py : -n 4") == "a:4 b:1"
    assert placement("-n 1 -host b y.py : -n 3 -host b,a z.py : -n 1 -host c") == "b:3 a:1 c:1"


def test_the_universe_is_a_number_or_the_hosts_slots():
    lines = ["-n 1", "-n 1 -usize 9", "-n 1 -usize INFINITE", "-n 1 -usize SYSTEM -f hosts"]
    assert [translated(f"{line} x.py").universe_size for line in lines] == [None, 9, None, 8]


MISTAKES = {
    "-l x.py : -n 2 y.py": "the first of several programs has no -n",
    "-n 1 x.py : -n 2": "no program follows -n 2",
    "-n 1 x.py : -n two y.py": "-n two: expected a whole number",
    "-n 1 x.py : --max-restarts 1 -n 2 y.py": "--max-restarts is not a flag of one program",
    "-n 1 x.py : -n 2 -envnone y.py": "-envnone is not supported",
    "-n 1 x.py : -n 2 -host a y.py": "only some of the programs name their hosts",
    "-n 1 -host a x.py : -n 1 -host b y.py : -n 1 -host a z.py": "ranks on a would not be consecutive",
    "-n 1 -usize many x.py": "a number, SYSTEM or INFINITE",
    "-np 4 --map-by ppr:1:socket -rf r -genvnone A : -n 2 B": "(?s)ppr.*-rf.*-genvnone",
    "-np 9 -hostfile hosts x.py": "8 slots; list more, or add --oversubscribe",
    "-np 5 -N 2 -H a,b x.py": "4 slots",
    "-N 2 --map-by ppr:3:node x.py": "contradicts",
    "--map-by ppr:x:node x.py": "a whole number",
    "-hostfile hosts -H d x.py": "unlike d",
    "-H a --hosts b x.py": "contradicts --hosts",
    "-H a:x x.py": "-H: 'x' is not a number",
    "-n 1 -H a:2,b:2 --nnodes 2 x.py": "without a rank",
    "-n 4 --nproc 3 -hosts a,b x.py": "contradicts --nproc",
    "-l --no-prefix x.py": "contradicts",
    "-x =1 x.py": "a variable's name",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_named(line):
    with pytest.raises(click.UsageError, match=MISTAKES[line]):
        translated(line)


def test_our_own_paths_do_not_move_with_the_ranks_folder(tmp_path):
    (tmp_path / "there").mkdir()
    jobs.write_script(tmp_path / "there", "import os; print(os.getcwd(), os.environ['PWD'])")
    job = jobs.run("-l", "-wdir", "there", "--report", "end.json", "--output-filename", "logs", "job.py")
    assert job.stdout == f"[0] {tmp_path}/there {tmp_path}/there\n"
    assert (tmp_path / "end.json").exists() and list(tmp_path.glob("logs/*/*/rank-0.log"))
    assert "cannot enter the folder nowhere" in jobs.run("-wdir", "nowhere", "job.py", expect=2).stderr
