"""What the ranks of signals/save_slowly_on_term.py say that they have received."""

import re
from collections import Counter


def received(output):
    return Counter(re.findall(r"rank(\d):SIG(\w+)", output))


def once_each(ranks, *user_signals):
    wanted = [(str(rank), name) for rank in range(ranks) if rank != 1 for name in user_signals]
    return Counter(wanted + [(str(rank), "TERM") for rank in range(ranks)])
