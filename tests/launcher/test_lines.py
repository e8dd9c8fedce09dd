from hypothesis import given
from hypothesis import strategies as st

from dlaunch.launcher.output.lines import LineSplitter
from dlaunch.launcher.output.screen import Screen


def split(pieces):
    splitter = LineSplitter()
    return [line for piece in pieces for line in splitter.feed(piece)] + splitter.finish()


@given(st.lists(st.lists(st.sampled_from([b"a", b"\xff", b"\r", b"\n"]), min_size=1).map(b"".join)))
def test_lines_do_not_depend_on_how_the_bytes_arrive(pieces):
    assert split(pieces) == split([b"".join(pieces)])


def test_a_bar_leaves_its_last_frame_and_crlf_is_one_ending():
    assert split([b"\r 10%", b"\r 50%\r100%\nplain\r\n"]) == [b"100%", b"plain"]


def test_an_interrupted_line_is_written_again_whole():
    for terminal, ending in ((True, b"\r\x1b[K"), (False, b"\n")):
        screen = Screen(terminal)
        data = screen.open_line("a", b"[0] name: ") + screen.lines("b", b"[1] ", [b"x", b"y"])
        data += screen.lines("a", b"[0] ", [b"name: me"])
        assert data == b"[0] name: " + ending + b"[1] x\n[1] y\n[0] name: me\n"
