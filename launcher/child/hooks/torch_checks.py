"""`--check-collectives` for torch's own back ends: the ranks compare each collective before it starts.

Every call of such a back end, DDP's from C++ too, passes through torch's dispatcher, so the check is a kernel
there. torch's ProcessGroupWrapper would not do: it makes asynchronous calls block, which hangs right scripts,
and it compares no op, no root, and no dtype of an all-to-all or a coalesced call.
"""

from __future__ import annotations

import os

from .. import origins
from ..after_import import after_import

VARIABLE = "DLAUNCH_ATTEMPT_CHECK"


def install_on_import() -> None:
    if os.environ.get(VARIABLE):
        with origins.StandardFirst():
            from . import torch_calls
        origins.forget_shadowed()
        after_import("torch", torch_calls.add_kernels)
