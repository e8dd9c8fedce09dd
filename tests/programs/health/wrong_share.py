"""As sitecustomize, it spoils this host's share, so that all get one wrong sum. Alone, it sums rightly."""

import os

if os.environ.get("TORCHELASTIC_RUN_ID", "").startswith("sums."):
    from dlaunch.collectives.communicator import Communicator

    honest = Communicator.all_reduce
    Communicator.all_reduce = lambda self, x, *rest, **named: honest(self, x + 1, *rest, **named)
