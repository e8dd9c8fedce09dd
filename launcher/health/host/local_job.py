"""The verified all-reduce, as a job of this host alone."""

from __future__ import annotations

import os

from dlaunch.launcher import cgroups, codec, events, formatting
from dlaunch.launcher.config import devices
from dlaunch.launcher.config.job import JobConfig, StoreChoice
from dlaunch.launcher.config.output import SILENT
from dlaunch.launcher.config.preload import Preload
from dlaunch.launcher.config.program import Program
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.failure import verdict
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.health.host import all_reduce as program
from dlaunch.launcher.health.host.checks import RERUN_ALL_REDUCE, CheckResult, Setting
from dlaunch.launcher.launch import run_node
from dlaunch.store.token import new_token

_MOST_CPU_RANKS = 8
WRONG_NUMBERS_FIX = (
    "train nothing here until this passes: reinstall the library, see that LD_PRELOAD and LD_LIBRARY_PATH "
    "bring in no other, then test the memory (memtester, dcgmi diag -r 3)"
)


@dataclass(frozen=True)
class JobResults:
    results: list[program.RankResult]  # of this node's ranks, in their order
    cause: Failure | None


def run_job(config: JobConfig) -> JobResults:
    """This node's part of any job whose ranks run the all-reduce."""
    results = []

    def collect(event: events.Event) -> None:
        if isinstance(event, events.Message):
            results.append(codec.loads(program.RankResult, event.text.encode()))

    cause = run_node(config, lambda _: collect).cause
    return JobResults(sorted(results, key=lambda result: result.rank), cause)


def all_reduce(setting: Setting) -> CheckResult:
    nproc = setting.nproc
    if setting.device == "cpu":
        nproc = max(2, min(nproc, cgroups.usable_cpus(), _MOST_CPU_RANKS))
    try:
        placement = devices.place(nproc, setting.device, os.environ)
    except RequestError as error:
        return CheckResult("skip", str(error))
    config = JobConfig(
        Program("module", program.__name__, []),
        job_id=f"health-{os.urandom(3).hex()}",
        nproc=nproc,
        device=placement.device,
        device_library=placement.library,
        store=StoreChoice(None, new_token()),
        preload=Preload(["numpy", "dlaunch.collectives.world"]),
        env={"OMP_NUM_THREADS": "1"},
        output=SILENT,
        record=False,
    )
    ended = run_job(config)
    results, cause = ended.results, ended.cause
    for state, fix in (("wrong", WRONG_NUMBERS_FIX), ("error", RERUN_ALL_REDUCE)):
        if failed := [result for result in results if result.state == state]:
            others = [result.rank for result in failed[1:]]
            return CheckResult(
                "fail", failed[0].detail + (f"; {formatting.ranks(others)} too" if others else ""), fix
            )
    if cause:
        return CheckResult("fail", verdict.headline(cause), cause.hint or RERUN_ALL_REDUCE)
    if len(results) < nproc:
        return CheckResult("fail", f"only {len(results)} of {nproc} ranks gave a result", RERUN_ALL_REDUCE)
    skipped = [result for result in results if result.state == "skip"]
    return CheckResult("skip", skipped[0].detail) if skipped else CheckResult("ok", results[0].detail)
