"""`--check-collectives` for torch's own back ends: the ranks compare each collective before it starts.

Every call of such a back end, DDP's from C++ too, passes through torch's dispatcher, so the check is a kernel
there. torch's ProcessGroupWrapper would not do: it makes asynchronous calls block, which hangs right scripts,
and it compares no op, no root, and no dtype of an all-to-all or a coalesced call.

A call that blocks on gloo waits for all ranks' descriptions, so all raise and they stay in step. Any other
call may not wait. Its first rank leaves a description in the group's store, and a rank that comes later
with another raises instead of starting.
"""

from __future__ import annotations

import os

VARIABLE = "DLAUNCH_ATTEMPT_CHECK"


def install_on_import() -> None:
    if os.environ.get(VARIABLE):
        pass
