"""What the with_*.py beside it do. Each of those imports its library first, so that it is preloaded."""

import os


def fail_twice(total):
    """Rank 1 is killed in the first attempt, and rank 2 raises in the second, while the others wait."""
    rank, restarts = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    print("rank", rank, "restart", restarts, "sum", total(), "port", os.environ["MASTER_PORT"])
    total()
    if (rank, restarts) == (1, 0):
        os.kill(os.getpid(), 9)
    if (rank, restarts) == (2, 1):
        raise ValueError("a bad batch")
    total()
