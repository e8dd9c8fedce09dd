"""A recording as one SVG file: ranks at the top, then their processes, then each call below its caller."""

from __future__ import annotations

import html
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from dlaunch.launcher import formatting
from dlaunch.launcher.control.profile import Recording
from dlaunch.launcher.failure.views import Frame

_ROW, _TOP, _FOOT = 19, 58, 12
_NARROWEST = 1 / 20_000  # of the whole. A box below that is left out; its time stays in its caller's.
_LEGEND = "Width is time, working or waiting. Orange is the script, blue is libraries. Click a box to zoom."
_STYLE = """
svg { font: 12px system-ui, sans-serif }
.box { cursor: pointer }
.box text { pointer-events: none }
.box rect { stroke: #fff }
.box:hover rect { stroke: #111 }
.group text { fill: #fff }
"""
_SCRIPT = """
const boxes = [...document.querySelectorAll(".box")];
const place = box => [+box.dataset.start, +box.dataset.width, +box.getAttribute("y")];
document.documentElement.addEventListener("click", event => {
  const chosen = event.target.closest(".box");
  const [from, span, level] = chosen ? place(chosen) : place(boxes[0]);
  for (const box of boxes) {
    const [start, width, y] = place(box);
    const left = Math.max(start, from), right = Math.min(start + width, from + span);
    box.style.display = right > left ? "" : "none";
    box.style.opacity = y < level ? 0.55 : 1;
    box.setAttribute("x", 100 * (left - from) / span + "%");
    box.setAttribute("width", 100 * Math.max(0, right - left) / span + "%");
  }
});
"""


@dataclass
class _Box:
    time: int = 0
    below: dict[Frame | str, _Box] = field(default_factory=dict)


def render(recording: Recording) -> str:
    root = _Box()
    for rank, process, stacks in recording.in_order():
        for stack in sorted(stacks, key=lambda stack: [(frame.file, frame.line) for frame in stack]):
            box = root
            root.time += stacks[stack]
            path: list[Frame | str] = [recording.names.describe(rank), process, *stack]
            for key in path:
                box = box.below.setdefault(key, _Box())
                box.time += stacks[stack]
    rows = list(_draw("all", root, 0, 0, root.time, root.time))
    height = _TOP + _ROW * (max(depth for depth, _ in rows) + 1) + _FOOT
    return "\n".join(
        [
            '<?xml version="1.0" encoding="UTF-8"?>',
            f'<svg xmlns="http://www.w3.org/2000/svg" width="100%" height="{height}">',
            f"<title>{_text(recording.title)}</title><style>{_STYLE}</style>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            f'<text x="1%" y="24" font-size="17" font-weight="600">{_text(recording.title)}</text>',
            f'<text x="1%" y="44" fill="#555">{_LEGEND}</text>',
            '<svg x="1%" width="98%">',
            *(row for _, row in rows),
            f"</svg><script><![CDATA[{_SCRIPT}]]></script></svg>\n",
        ]
    )


def _draw(
    key: Frame | str, box: _Box, depth: int, start: int, whole: int, process: int
) -> Iterator[tuple[int, str]]:
    """Each box is an <svg> of its own, which cuts its label to fit at any width of the window."""
    if isinstance(key, str):
        kind, label, colour, process = "box group", key, "#475569", box.time
        tip = f"{key}: {box.time / 1e6:.2f}s"
    else:
        kind, colour = "box", _colour(key)
        label = f"{key.function} ({os.path.basename(key.file)}:{key.line})" if key.file else key.function
        tip = f"{label}: {box.time / 1e6:.2f}s, {box.time / process:.1%} of its process"
    lines = [tip] if isinstance(key, str) else [tip, key.file, key.text]
    title = "\n".join(_text(line) for line in lines if line)
    yield (
        depth,
        f'<svg class="{kind}" x="{start / whole:.4%}" y="{_TOP + depth * _ROW}" height="{_ROW}" '
        f'width="{box.time / whole:.4%}" data-start="{start}" data-width="{box.time}"><title>{title}</title>'
        f'<rect width="100%" height="100%" fill="{colour}"/><text x="4" y="13.5">{_text(label)}</text></svg>',
    )
    for inner_key, inner in box.below.items():
        if inner.time >= whole * _NARROWEST:
            yield from _draw(inner_key, inner, depth + 1, start, whole, process)
        start += inner.time


def _colour(frame: Frame) -> str:
    """The same function has the same shade in every rank."""
    shade = zlib.crc32(frame.function.encode(errors="replace")) % 16
    return (
        f"hsl({205 + shade}, 45%, {76 + shade // 2}%)" if frame.is_library else f"hsl({22 + shade}, 95%, 66%)"
    )


def _text(text: str) -> str:
    """XML has no way to write the two non-characters."""
    return html.escape(formatting.printable(text).replace("\ufffe", "\ufffd").replace("\uffff", "\ufffd"))
