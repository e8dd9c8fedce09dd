import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlaunch.store.errors import ProtocolError
from dlaunch.store.tcp import protocol
from dlaunch.store.tcp.protocol import Parser

FRAMES = st.tuples(
    st.integers(0, 255), st.integers(0, 2**64 - 1), st.lists(st.binary(max_size=30), max_size=5)
)


def wire(frame):
    return b"".join(protocol.encode(*frame))


@given(st.lists(FRAMES, max_size=5), st.integers(1, 300))
def test_frames_survive_however_the_stream_is_cut(frames, step):
    stream = protocol.greeting() + b"".join(map(wire, frames))
    parser, version, parsed = Parser(), None, []
    for start in range(0, len(stream), step):
        parser.feed(stream[start : start + step])
        version = version or parser.version()
        while version and (frame := parser.frame()):
            parsed.append(frame)
    assert (version, parsed, parser.pending()) == (protocol.VERSION, frames, 0)


@given(FRAMES, st.integers(1, 200))
def test_a_sole_frame_is_the_same_whole_or_cut_and_nothing_may_follow_it(frame, cut):
    data, parser = wire(frame), Parser()
    assert (parser.sole_frame(data[:cut]) or parser.sole_frame(data[cut:]), parser.pending()) == (frame, 0)
    with pytest.raises(ProtocolError, match="before the last was answered"):
        parser.sole_frame(data + b"x")


def test_a_frame_that_comes_whole_is_held_to_the_limit():
    with pytest.raises(ProtocolError, match="over the limit"):
        Parser().sole_frame(wire((1, 2, [bytes(protocol.HANDSHAKE_FRAME_BYTES)])))


@given(FRAMES)
def test_no_part_of_a_frame_is_a_frame(frame):
    parser = Parser()
    for byte in wire(frame):
        assert parser.frame() is None
        parser.feed(bytes([byte]))
    assert parser.frame() == frame


@given(st.integers(0, 40), st.lists(st.sampled_from([0, 0, 0, 0, 1, 4, 255]), min_size=60, max_size=60))
def test_any_body_is_refused_or_is_the_encoding_of_what_was_parsed(length, body):
    data = length.to_bytes(8, "big") + bytes(body)
    parser = Parser()
    parser.feed(data)
    try:
        frame = parser.frame()
    except ProtocolError as error:
        assert "do not add up" in str(error)
    else:
        assert wire(frame) == data[: 17 + length]


@given(st.integers(protocol.HANDSHAKE_FRAME_BYTES + 1, 2**64 - 1))
def test_an_oversized_frame_is_refused_from_its_header(length):
    parser = Parser()
    parser.feed(length.to_bytes(8, "big") + bytes(9))
    with pytest.raises(ProtocolError, match="over the limit"):
        parser.frame()


@given(
    st.sampled_from([b"", b"dlaunch-store "]), st.binary(min_size=32).filter(lambda b: not b[:1].isdigit())
)
def test_noise_is_not_a_greeting(start, noise):
    parser = Parser()
    parser.feed(start + noise)
    with pytest.raises(ProtocolError):
        parser.version()


@given(st.lists(st.sampled_from([b"", b"small", bytes(40_000), bytes(70_000)]), max_size=6))
def test_large_fields_are_sent_without_a_copy(fields):
    pieces = protocol.encode(1, 2, fields)
    parser = Parser(1 << 20)
    parser.feed(b"".join(pieces))
    assert parser.frame() == (1, 2, fields)
    assert all(any(piece is field for piece in pieces) for field in fields if len(field) == 70_000)
