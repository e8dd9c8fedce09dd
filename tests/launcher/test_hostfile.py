import codecs

import pytest

from dlaunch.launcher.config.hostfile import Host, parse_hosts, read_hostfile
from dlaunch.launcher.errors import RequestError


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "hosts"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(host.login, host.slots) for host in read_hostfile(str(path))]

    return read


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("a slots=4 max_slots=8\nb max-slots=2", [("a", 4), ("b", 2)]),
        ("a:4\nb\n", [("a", 4), ("b", None)]),
        ("# rack 1\n\n  worker-1\tSlots = 8  # new\n#b\n", [("worker-1", 8)]),
        ("a\nb\nA\n", [("a", 2), ("b", 1)]),
        ("a:2\nb\na slots=3\n", [("a", 5), ("b", None)]),
        ("a 2 main.q@a UNDEFINED\nb 4 all.q@b.x 0,0:0,1\na 1 other.q <NULL>", [("a", 3), ("b", 4)]),
        ("a 2\nb\t3  # new\nc 1 d 2", [("a", 2), ("b", 3), ("c", 1), ("d", 2)]),
        ("a slots=0\nb slots=1", [("b", 1)]),
        ("localhost:2\nlocalhost:2", [("localhost", 2), ("localhost", 2)]),
        ("n[09-10,3]:2", [("n09", 2), ("n10", 2), ("n3", 2)]),
        ("r[1-2]n[1-2].ib", [(f"r{r}n{n}.ib", None) for r in (1, 2) for n in (1, 2)]),
        ("me@10.0.0.[1-2] slots=2", [("me@10.0.0.1", 2), ("me@10.0.0.2", 2)]),
        ("fd77::1 slots=2\n[fd77::2]:3\nfd77::3:4", [("fd77::1", 2), ("fd77::2", 3), ("fd77::3:4", None)]),
    ],
)
def test_hostfiles_are_read_as_other_launchers_read_them(read, text, hosts):
    assert read(text) == hosts


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_encoding_and_line_ends_make_no_difference(read, encoding, newline):
    assert read(newline.join(["a:2 # café", "b slots=3", ""]).encode(encoding)) == [("a", 2), ("b", 3)]


def test_joined_files_may_have_a_mark_in_the_middle(read):
    assert read(b"a\n" + codecs.BOM_UTF8 + b"b\n") == [("a", None), ("b", None)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("b slots=four", "not a number"),
        ("b:", "not a number"),
        ("b:-1", "not a number"),
        ("b slot=4", "cannot use 'slot=4'"),
        ("b c", "cannot use 'c'"),
        ("b 2 c", "cannot use '2'"),
        ("b,4", "'4' is not a host"),
        ("b:2 slots=4", "given twice"),
        ("b slots=4 max_slots=2", "above max_slots"),
        ("-v", "not a host"),
        ("-l@b", "not a user"),
        ("b;c", "not a host"),
        ("n[4-1]", "rising range"),
        ("n[1-4", "not a host"),
        ("n[1-999999999]", "more than"),
        ("n[1-999]m[1-999]", "more than"),
    ],
)
def test_a_bad_line_is_named(read, line, words):
    with pytest.raises(RequestError, match=f"hosts, line 3: .*{words}"):
        read(f"a\r\n\r\n{line}\r\n")


def test_an_empty_or_missing_file_is_refused(read, tmp_path):
    with pytest.raises(RequestError, match="names no host"):
        read("# nothing\n")
    with pytest.raises(RequestError, match="cannot read the hostfile"):
        read_hostfile(str(tmp_path / "absent"))


def test_commas_inside_a_range_do_not_split_a_list():
    assert parse_hosts("n[1,3]:2, me@b,") == [Host("n1", 2), Host("n3", 2), Host("b", user="me")]
