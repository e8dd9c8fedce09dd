"""When the coordinator orders a commit written to --state-dir."""

from dlaunch.launcher.rendezvous.commit_messages import Commit, CommitStatus, Holding, Secured
from dlaunch.launcher.rendezvous.commit_tracker import CommitTracker
from dlaunch.launcher.rendezvous.messages import Node, RendezvousConfig, Status
from dlaunch.launcher.rendezvous.roster import Roster
from dlaunch.launcher.rendezvous.state import JobState, NodeSlot


def test_a_write_under_way_holds_back_the_next_but_not_once_its_node_is_lost():
    state, roster = JobState("run", 1, "a", {}, {}), Roster()
    tracker = CommitTracker(RendezvousConfig(state_dir="state", state_every=1), state, roster, now=0)

    def saved_after(step, host, attempt, is_saving):
        state.attempt, state.slots = attempt, [NodeSlot(host, host, 1, "127.0.0.1")]
        commit = Commit(step, step, f"run-{attempt}", [[1, 1]])
        commits = CommitStatus([Holding(commit, [0], 1)], 1, attempt, Secured(commit, 1, False), is_saving)
        status = Status(Node(host, host, 1, address="127.0.0.1"), running=True, commits=commits)
        roster.hear(status, 10 * step)
        tracker.hear(status, 10 * step)
        return int(state.save.name.split("-")[1])

    assert saved_after(1, "a", 0, is_saving=False) == 1
    assert saved_after(2, "a", 0, is_saving=True) == 1
    roster.remove("a")
    assert saved_after(3, "b", 1, is_saving=False) == 3
