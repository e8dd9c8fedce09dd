"""It first touches its GPU within the loop, when torch has yet to make that device's generator."""

import torch
from outcome import maybe_die, report

import dlaunch

state = dlaunch.State({"draws": []}, every=1)
first = state.step
for step in state.steps(3):
    torch.cuda.init()
    generator = torch.cuda.default_generators[0]
    state["draws"].append(torch.rand((), device="cuda", generator=generator).item())
    maybe_die(step)
report(first=first, result=state["draws"])
