"""torch's requests parse alike however they are cut up, and nothing else gets past the parser."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlaunch.launcher.torch_store import protocol
from dlaunch.launcher.torch_store.protocol import Code, Parser, Request
from dlaunch.store.errors import ProtocolError

GREETING = b"\0" + struct.pack("=I", 0x3C85F7CE)
KINDS = {"k": st.binary(max_size=20), "v": st.binary(max_size=50)}
KINDS |= {"u": st.integers(0, 2**32 - 1), "i": st.integers(-(2**63), 2**63 - 1)}


@st.composite
def requests(draw):
    """One, and its bytes."""
    request = Request(draw(st.sampled_from([code for code in Code if code != Code.VALIDATE])))
    layout, data = protocol.LAYOUTS[request.code], bytes([request.code])
    if layout.startswith("*"):
        count = draw(st.integers(0, 4))
        layout, data = layout[1:] * count, data + struct.pack("=Q", count)
    for kind in layout:
        item = draw(KINDS[kind])
        if kind in "kv":
            (request.keys if kind == "k" else request.values).append(item)
            data += struct.pack("=Q", len(item)) + item
        else:
            request.number = item
            data += struct.pack("=I" if kind == "u" else "=q", item)
    return request, data


def parse(pieces):
    """The requests after the greeting, and then the error if there is one."""
    parser, found = Parser(), []
    try:
        for piece in pieces:
            parser.feed(piece)
            found += iter(parser.request, None)
    except ProtocolError as error:
        found.append(str(error))
    return found[1:]


def bytewise(data):
    return [data[at : at + 1] for at in range(len(data))]


@given(st.lists(requests(), max_size=6), requests(), st.data())
def test_whole_byte_by_byte_and_with_trailing_data(sent, following, data):
    stream = GREETING + b"".join(encoded for _, encoded in sent)
    stream += following[1][: data.draw(st.integers(0, len(following[1]) - 1))]
    cut = data.draw(st.integers(0, len(stream)))
    for pieces in ([stream], bytewise(stream), [stream[:cut], stream[cut:]]):
        assert parse(pieces) == [request for request, _ in sent]


@given(st.lists(requests(), min_size=1, max_size=4), st.binary(max_size=12), st.data())
def test_garbage_is_refused_or_parsed_alike_however_it_is_cut(sent, garbage, data):
    stream = b"".join(encoded for _, encoded in sent)
    at = data.draw(st.integers(0, len(stream)))
    stream = GREETING + stream[:at] + garbage + stream[at + data.draw(st.integers(0, 12)) :]
    assert parse([stream]) == parse(bytewise(stream))


@pytest.mark.parametrize(
    ("stream", "words"),
    [
        (b"GET / HTTP/1.1\r\n", "is not the code"),
        (b"\x07", "is not the code"),  # before the greeting
        (b"\0abcd", "not from torch's client"),
        (GREETING + b"\x13", "is not the code"),
        (GREETING + b"\x03" + struct.pack("=Q", protocol.KEY_BYTES + 1), "a key is 8,193 bytes"),
        (GREETING + b"\x01" + struct.pack("=QQ", 0, protocol.VALUE_BYTES + 1), "a value is"),
        (GREETING + b"\x06" + struct.pack("=Q", 2**64 - 1), "keys; the limit is 131,072"),
    ],
)
def test_a_bad_request_is_refused_from_its_first_bytes(stream, words):
    parser = Parser()
    parser.feed(stream)
    with pytest.raises(ProtocolError, match=words):
        list(iter(parser.request, None))


def test_values_that_each_fit_may_not_add_up_to_any_size(monkeypatch):
    monkeypatch.setattr(protocol, "REQUEST_BYTES", 100)
    pair = protocol.string(b"k") + protocol.string(bytes(40))
    assert "it is 123 bytes long" in parse([GREETING + b"\x0b" + struct.pack("=Q", 3) + pair * 3])[0]
