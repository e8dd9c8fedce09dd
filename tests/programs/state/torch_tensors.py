"""Tensors of every kind, in a compiled model with a fused optimizer. Argument: the device."""

import sys

import torch
from outcome import ATTEMPT, digest, maybe_die, report
from torch import nn
from torch.optim import lr_scheduler

import dlaunch

device = sys.argv[1]
torch.backends.cudnn.deterministic = True
for unusable in (torch.eye(2).to_sparse(), nn.Linear(1, 1, device="meta"), nn.LazyLinear(1)):
    try:
        dlaunch.State({"unusable": [unusable]})
    except dlaunch.DlaunchError as error:
        assert "cannot keep unusable/0" in str(error)
    else:
        raise AssertionError(unusable)

torch.manual_seed(0)
network = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Dropout(0.2))
network.to(device, memory_format=torch.channels_last)
optimizer = torch.optim.AdamW(network.parameters(), fused=True)
plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
phases = [lr_scheduler.LambdaLR(optimizer, lambda step: 1 + step), lr_scheduler.ExponentialLR(optimizer, 0.5)]
scheduler = lr_scheduler.SequentialLR(optimizer, phases, [4])
generator = torch.Generator(device).manual_seed(1)
dtypes = (torch.bfloat16, torch.complex128, torch.int8)
tensors = [torch.zeros(4, 3, dtype=dtype, device=device)[::2].T for dtype in dtypes]
tensors += [torch.zeros(shape, dtype=torch.float16, device=device) for shape in ((), (0, 2))]

values = {
    "optimizer": optimizer,
    "schedulers": (plateau, scheduler),
    "generator": generator,
    "tensors": tensors,
}
# Only the first attempt compiles, which must not change the paths.
model = network if ATTEMPT else torch.compile(network, backend="eager")
state = dlaunch.State({"model": model, **values}, every=1)
first = state.step
for step in state.steps(6):
    loss = network(torch.randn(2, 3, 4, 4, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    plateau.step(loss.item())
    scheduler.step()
    for tensor in tensors:
        tensor += (9 * torch.rand(tensor.shape, device=device, generator=generator)).to(tensor.dtype)
    if step == 0:
        state["added"] = (
            torch.rand(3, 2, device=device).T.requires_grad_(),
            torch.rand(3, device=device) > 0.5,
        )
    maybe_die(step)

added = state["added"][0]
everything = (*network.state_dict().values(), *tensors, *state["added"])
bits = digest(tensor.detach().cpu().to(torch.complex128).numpy() for tensor in everything)
report(first=first, device=str(added.device), result=[bits, added.stride(), added.requires_grad])
