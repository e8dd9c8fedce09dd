from hypothesis import given
from hypothesis import strategies as st

from dlaunch.launcher.output.lines import LineBuffer, LineSplitter
from dlaunch.launcher.output.screen import Screen
from dlaunch.launcher.remote import protocol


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


PIECES = st.lists(st.lists(st.sampled_from([b"a", b"\xff", b"\r", b"\n", b"\x1e"])).map(b"".join))


@given(PIECES, st.sampled_from([b"", b"[0] "]), st.data())
def test_a_file_gets_every_byte_whenever_the_open_line_is_shown(pieces, prefix, data):
    buffer, screen, chunks = LineBuffer(), Screen(terminal=False), []
    for piece in pieces:
        chunks += [buffer.feed(piece), buffer.take() if data.draw(st.booleans()) else b""]
    written = b"".join(screen.append("a", prefix, chunk) for chunk in [*chunks, buffer.take()] if chunk)
    assert written.replace(b"[0] ", b"") == b"".join(pieces)
    assert all(line.startswith(prefix) for line in written.removesuffix(b"\n").split(b"\n") if written)


def test_an_interrupted_line_in_a_file_goes_on_without_repeating_itself():
    screen = Screen(terminal=False)
    data = screen.append("a", b"[0] ", b"\r1%") + screen.append("b", b"[1] ", b"x\ry\r\n")
    data += screen.append("a", b"[0] ", b"\r2%\n")
    assert data == b"[0] \r[0] 1%\n[1] x\ry\r\n[0] \r[0] 2%\n"


@given(PIECES, st.integers(1, 60))
def test_a_nodes_messages_leave_its_output_as_it_was(pieces, size):
    mark = protocol.new_mark()
    sent, decoder = protocol.encode(protocol.Alive(), mark).join(pieces), protocol.Decoder(mark)
    parts = [part for at in range(0, len(sent), size) for part in decoder.feed(sent[at : at + size])]
    assert b"".join(part for part in parts if isinstance(part, bytes)) + decoder.finish() == b"".join(pieces)
    assert parts.count(protocol.Alive()) == len(pieces[1:])
