"""Ranks as options name them: `0,2-3`, or in a job with roles `trainer:0-1,rollout`."""

from __future__ import annotations

import re
from collections.abc import Collection

from dlaunch.launcher import formatting
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rank_names import RankNames

_ROLE, _NUMBER = r"[A-Za-z][\w./-]*", "[0-9]{1,9}"
_PART = re.compile(rf"({_ROLE})|(?:({_ROLE})\s*:\s*)?({_NUMBER})(?:\s*-\s*({_NUMBER}))?", re.ASCII)


@dataclass(frozen=True)
class Selection:
    # Each has a role and its ranks, or None for all. Numbers without a role are of the one before them.
    parts: tuple[tuple[str, range | None], ...]

    @classmethod
    def parse(cls, text: str) -> Selection:
        """Raises ValueError with what it expects."""
        parts: list[tuple[str, range | None]] = []
        for word in text.split(","):
            match = _PART.fullmatch(word.strip())
            ranks = range(int(match[3]), int(match[4] or match[3]) + 1) if match and match[3] else None
            if not match or ranks == range(0):
                raise ValueError("numbers and rising ranges, such as 0,2-3; with roles, trainer:0-1,rollout")
            parts.append((match[1] or match[2] or (parts[-1][0] if parts else ""), ranks))
        return cls(tuple(parts))

    def holds(self, number: int, names: RankNames) -> bool:
        return any(_is_in(part, number, names) for part in self.parts)

    def among(self, numbers: Collection[int], names: RankNames, job_id: str) -> list[int]:
        """Raises RequestError if it names a rank that is none of `numbers`."""
        for part in self.parts:
            role, ranks = part
            found = {names.split(number)[1] for number in numbers if _is_in(part, number, names)}
            if not found or len(found) < len(ranks or ()):
                missing = [rank for rank in (ranks or range(0))[: len(found) + 1000] if rank not in found]
                what = f"{role} {formatting.ranks(missing)}".lstrip() if ranks else f"role {role}"
                raise RequestError(f"job {job_id} has no {what}; it has {names.describe(*numbers)}")
        return sorted(number for number in numbers if self.holds(number, names))


def _is_in(part: tuple[str, range | None], number: int, names: RankNames) -> bool:
    """Without a role, numbers are those of the job's first world."""
    (wanted, ranks), (role, rank) = part, names.split(number)
    return (role == wanted if wanted else rank == number) and (ranks is None or rank in ranks)
