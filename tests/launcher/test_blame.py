"""What the libraries print when a peer is lost or late, and what the verdict makes of it."""

import dataclasses
import signal

import pytest

from dlaunch.launcher import formatting
from dlaunch.launcher.control import display
from dlaunch.launcher.failure import classify, verdict
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.failure.root_cause import FailureLog
from dlaunch.launcher.failure.views import Frame, RankView

SCRIPT, LIBRARIES = "/home/me/train.py", "/venv/site-packages"
C10D = f"{LIBRARIES}/torch/distributed/distributed_c10d.py"
PADDLE = f"{LIBRARIES}/paddle/distributed/communication/stream/all_reduce.py"
GLOO_GONE = "[/third_party/gloo/gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.2]:1"
OURS = "dlaunch.collectives.errors.CommunicationError"
WATCHDOG = (
    "  what():  [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, "
    "Timeout(ms)=600000) ran for 600013 milliseconds before timing out."
)


def raised(kind, text, file=SCRIPT, native=True, peers=()):
    stack = [(file, 9, "all_reduce"), (SCRIPT, 5, "step")]
    link = {"types": [kind], "message": text, "stack": stack, "native": native, "peers": peers}
    return classify.from_report({"event": "exception", "message": text, "traceback": "", "chain": [link]}, ())


@pytest.mark.parametrize(
    ("kind", "text", "file", "blame"),
    [
        ("builtins.RuntimeError", GLOO_GONE, SCRIPT, "peer-gone"),
        ("builtins.RuntimeError", "[gloo/pair.cc:584] TIMEOUT self_rank = 0", PADDLE, "peer-gone"),
        ("builtins.ValueError", "TCP receive error. Details: Success", PADDLE, "peer-gone"),
        ("torch.distributed.DistError", "NCCL error: remote process exited", C10D, "peer-gone"),
        ("mpi4py.MPI.Exception", "Other MPI error: ucx function: Endpoint timeout", SCRIPT, "peer-gone"),
        (OURS, "all_reduce failed. MPI says: Connection reset by remote peer", SCRIPT, "peer-gone"),
        (OURS, "rank 1 was interrupted in a call, or could not finish it", SCRIPT, "victim"),
        (OURS, "all_reduce timed out after 3 s", SCRIPT, "timed-out"),
        (OURS, "an earlier recv with this tag timed out or was interrupted", SCRIPT, "cause"),
        (OURS, "all_reduce failed. MPI says: Message truncated", SCRIPT, "cause"),
        ("mpi4py.MPI.Exception", "Invalid rank", SCRIPT, "cause"),
        ("builtins.TypeError", "got an unexpected keyword argument 'timeout'", C10D, "cause"),
        ("torch.distributed.DistError", "The server socket has failed to listen: EADDRINUSE", C10D, "cause"),
        ("builtins.OSError", "Connection reset by peer", f"{LIBRARIES}/urllib3/response.py", "cause"),
        ("builtins.OSError", "timed out", f"{LIBRARIES}/torch/distributed/checkpoint/filesystem.py", "cause"),
    ],
)
def test_an_error_is_a_consequence_only_if_a_library_lost_a_peer(kind, text, file, blame):
    assert raised(kind, text, file).blame == blame


@pytest.mark.parametrize(
    ("line", "blame"),
    [
        (f"[rank1]: RuntimeError: {GLOO_GONE}", "peer-gone"),
        ("[17.1] [node0:7] UCX  ERROR recv(6) failed: Connection reset by peer", "peer-gone"),
        ("curl: (56) Recv failure: Connection reset by peer", "cause"),
        ("TimeoutError: timed out", "cause"),
    ],
)
def test_a_programs_last_words_count_only_with_a_librarys_signature(line, blame):
    assert classify.from_status(1, [line], []).blame == blame


@pytest.mark.parametrize("status", [-signal.SIGABRT, 134], ids=["itself", "behind a shell"])
def test_a_timeout_that_was_caught_before_an_abort_is_not_its_cause(status):
    tail = ["[W socket.cpp:494] [c10d] timed out after 50ms", "terminate called without an active exception"]
    assert classify.from_status(status, tail, []).blame == "cause"


def judged(*records):
    """One record for each rank, in their order of arrival."""
    log = FailureLog({}, 0)
    for rank, record in enumerate(records):
        view = record.view and dataclasses.replace(record.view, rank=rank, host=f"n{rank}")
        log.add(f"n{rank}", dataclasses.replace(record, rank=rank, host=f"n{rank}", view=view), rank)
    return log.judge(1, len(records)).cause


def found_in(function, state="running"):
    view = RankView(0, "", 1, state, stack=[Frame(SCRIPT, len(function), function)])
    return classify.observed(view, None)[0]


def test_an_abort_by_the_watchdog_of_nccl_names_the_awaited_rank():
    tail = ["terminate called after throwing an instance of 'c10::DistBackendError'", WATCHDOG, "frame #0"]
    aborted = classify.from_status(-signal.SIGABRT, tail, [Frame(SCRIPT, 5, "step")])
    cause = judged(aborted, found_in("prepare"))
    assert (cause.rank, cause.exit_code) == (1, 134)
    assert f"rank 1 on n1, at {SCRIPT}:7 in prepare, until allreduce timed out" in cause.message
    assert "init_process_group(timeout=" in cause.hint


def test_a_timeout_blames_only_ranks_that_the_call_involved():
    def late(*peers):
        return raised("builtins.RuntimeError", "Timed out waiting 1ms", C10D, peers=peers)

    assert judged(late(0, 2), found_in("evaluate"), found_in("prepare")).rank == 2
    assert judged(late(0, 2), found_in("evaluate"), classify.left_early()).rank == 2
    assert judged(late(), classify.left_early()).rank == 0
    all_there = judged(late(0, 1), late(0, 1), found_in("evaluate"))
    assert (all_there.rank, all_there.kind) == (0, "exception") and "broken link" in all_there.hint
    crash = Failure("signal", "was killed by SIGSEGV", 139)
    assert judged(crash, late(), found_in("prepare")).rank == 0
    assert judged(late(), crash, found_in("prepare")).rank == 2


def test_a_rank_that_is_ending_by_its_own_timeout_was_not_awaited():
    def words(call):
        return [f"Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3, OpType={call})"]

    first = classify.from_status(1, words("BROADCAST"), [])
    ending = classify.giving_up(RankView(1, "", 1, "running"), words("ALLREDUCE"))
    assert "in different collectives" in judged(first, ending).message
    assert classify.giving_up(found_in("prepare").view, words("ALLREDUCE")) is None


def test_a_timeout_of_an_unknown_group_picks_none_of_several_absent_ranks():
    late = raised("builtins.RuntimeError", "Timed out waiting 1ms", C10D)
    cause = judged(found_in("evaluate"), late, found_in("prepare"))
    assert cause.rank == 1
    assert f"rank 0 on n0, at {SCRIPT}:8 in evaluate, or rank 2 on n2, at {SCRIPT}:7" in cause.message


@pytest.mark.parametrize("control", "\x00\x07\x08\r\n\x1b\x7f\x85\x9b\u200f\u2028\u202e\u2066\udcff")
def test_no_field_of_a_verdict_can_drive_the_terminal_or_begin_a_line(control):
    odd = f"a{control}dlaunch: forged"
    failure = Failure("exception", odd, 1, odd, 0, odd, odd, odd)
    stall = verdict.describe_stall(dataclasses.replace(failure, kind="stall"), None)
    texts = [verdict.of_job("j", Outcome(failure)), stall, display.block(odd), display.one_line(odd)]
    for text in [*texts, "\n".join(formatting.own_lines(odd))]:
        assert text.replace("\n", "").isprintable() and "\ndlaunch: forged" not in text
