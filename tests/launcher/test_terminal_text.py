import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlaunch.launcher.output.terminal_text import TerminalText

PARTS = st.sampled_from([b"a", b" ", b"\xff", b"\r", b"\n", b"\x1b", b"[A", b"\x1b[2K", b"\x1b[0m"])
PIECES = st.lists(st.lists(PARTS, min_size=1).map(b"".join))


def shown(*pieces, prefix=b"[0] ", columns=20):
    text = TerminalText(prefix)
    text.columns = columns
    return b"".join(map(text.feed, pieces)) + text.finish()


@given(PIECES)
def test_without_a_prefix_every_byte_passes(pieces):
    assert shown(*pieces, b"\n", prefix=b"") == b"".join(pieces) + b"\n"


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (b"\r 10%\r100%\nplain\r\n", b"[0] 100%\n[0] plain\n"),
        (b"\router\n\rinner\x1b[A\router 2\n", b"[0] outer\n[0] inner\x1b[A\r\x1b[K[0] outer 2\n"),
        (b"a\nb\r\x1b[2K\x1b[1A\x1b[2Kc\nd\n", b"[0] a\n\x1b[2K\x1b[1A\r\x1b[2K[0] c\n[0] d\n"),
        (b"\x1b[?25l1\r\x1b[?25h2\r3\n", b"[0] \x1b[?25h3\n"),
        (b"done\n\x1b[?25h", b"[0] done\n\x1b[?25h"),
        (b"\x1b[?25l\x1b[31mred\n", b"[0] \x1b[?25l\x1b[31mred\n\x1b[?25h\x1b[0m"),
    ],
)
def test_redrawing_keeps_its_moves_and_modes_and_never_erases_the_prefix(written, expected):
    assert shown(written) == shown(*(bytes([byte]) for byte in written)) == expected


def test_only_a_bar_is_narrowed_and_a_whole_line_is_never_cut():
    assert shown("\r50%|█████     | 1/2\n".encode()) == "[0] 50%|███   | 1/2\n".encode()
    assert shown(b"50%|#####     | 1/2\n") == b"[0] 50%|#####     | 1/2\n"
    assert shown(b"\r1234567890123456789\n") == b"[0] 1234567890123456789\n"
    text = TerminalText(b"[0] ")
    text.columns = 20
    assert (text.feed(b"\r1234567890123456789"), text.unfinished()) == (b"", b"[0] 123456789012345")


def test_a_line_that_is_being_edited_keeps_every_move():
    text = TerminalText(b"[0] ")
    text.feed(b"> ")
    text.is_edited = True
    assert text.feed(b"abc\r\x1b[C\x1b[Cx\n\r1\r2\n") == b"[0] > abc\r[0] \x1b[C\x1b[Cx\n[0] 2\n"
