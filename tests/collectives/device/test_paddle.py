"""Paddle's builds for devices, above a stand-in for their native core."""

from pathlib import Path

import pytest

from support import needs, stand_ins
from support.jobs import run

pytestmark = pytest.mark.usefixtures("no_device_settings")


@pytest.mark.parametrize(("machine", "kind"), [(stand_ins.nvidia, "gpu"), (stand_ins.kunlunxin, "xpu")])
def test_training_on_devices_resumes_from_its_state(machine, kind, tmp_path):
    needs.package("paddle")
    script = Path(__file__).parents[1] / "programs/paddle_on_device.py"
    job = run("--nproc", 2, "--max-restarts", 1, script, env=machine(2) | {"XDG_CACHE_HOME": str(tmp_path)})
    assert all(f"resumed on Place({kind}:{rank})\n" in job.stdout for rank in range(2)), job.output
