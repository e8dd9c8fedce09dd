"""Looking at a rank's threads leaves no trace in it."""

import gc
import threading
import time
import weakref

from dlaunch.launcher.child.probe import threads, waits
from dlaunch.launcher.child.timing.clocks import StepClock
from support import devices, needs


class Tensor:
    pass


def test_a_look_at_a_thread_keeps_none_of_its_locals_alive():
    held, is_holding, may_end = [], threading.Event(), threading.Event()

    def hold():
        tensor = Tensor()
        held.append(weakref.ref(tensor))
        is_holding.set()
        may_end.wait(30)

    gc.disable()
    try:
        (thread := threading.Thread(target=hold)).start()
        assert is_holding.wait(30)
        waits.find(threads.current_frames()[thread.ident], None, on_device=True, may_call_mpi=False)
        threads.survey(thread.ident)
        may_end.set()
        thread.join(30)
        assert held[0]() is None
    finally:
        gc.enable()


def test_a_group_whose_back_end_torch_has_chosen_counts_as_on_the_device():
    needs.package("torch")
    source = """
        import torch.distributed as dist
        from dlaunch.launcher.child.probe.torch_progress import entered

        dist.Backend.register_backend("anyccl", dist.ProcessGroupGloo, devices=["cpu"])
        for chosen in ("gloo", "anyccl"):
            dist.Backend.default_device_backend_map["cpu"] = chosen
            dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
            print(entered()[1])
            dist.destroy_process_group()
    """
    assert devices.python(source, env={}).split()[-2:] == ["False", "True"]


def test_a_wait_that_is_both_timed_and_sampled_counts_once(monkeypatch):
    monkeypatch.setattr(gc, "callbacks", [])
    clock = StepClock()
    clock.lap(time.monotonic(), goes_on=True, is_sampled=True)
    began, *others = clock.begin()
    clock.end_wait((began - 5, *others))
    clock.sampled += 5
    assert clock.lap(time.monotonic() + 10, goes_on=False, is_sampled=True)[1] == 5
