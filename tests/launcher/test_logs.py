"""The copy of a job's output: how it is kept, merged and printed; and the command line in the record."""

import random
import shlex
import shutil

import pytest

from dlaunch.launcher.config.redaction import masked_command
from dlaunch.launcher.control.logs import merge
from dlaunch.launcher.control.logs.merge import Source
from dlaunch.launcher.control.logs.printer import Printer
from dlaunch.launcher.logs import buffer, chunks, files
from dlaunch.launcher.logs.buffer import Buffer
from dlaunch.launcher.logs.capture import Capture
from dlaunch.launcher.logs.chunks import Chunk, Page


def chunk(number, size=50_000):
    return Chunk(0, float(number), 0, b"0", b"", (b"%d" % number).ljust(size))


def read_files(folder, offset=0):
    """The chunks' numbers, with None for each gap; and the offset after them."""
    found = []
    while (page := files.read(str(folder), offset, chunks.LEAST_PAGE)).chunks:
        found += [None] * (page.start > offset) + [int(each.data) for each in page.chunks]
        offset = page.next
    return found, offset


def test_memory_holds_the_recent_output_and_up_to_the_limit_for_a_reader(monkeypatch):
    monkeypatch.setattr(buffer, "LIMIT", 4 << 20)
    kept = Buffer(recent=1 << 20)
    kept.hold("slow", 0)
    for number in range(60):
        kept.append(chunk(number))
    assert kept.read(0)[0] == 0
    for number in range(60, 200):
        kept.append(chunk(number))
    assert 4 << 20 <= kept.end - kept.read(0)[0] < 5 << 20
    kept.release("slow")
    start, data = kept.read(0)
    assert 1 << 20 <= kept.end - start < 2 << 20 and chunks.decode(data)[1] == len(data)


def test_files_rotate_under_a_reader_and_a_gap_is_told(tmp_path):
    node, followed, offset = files.NodeFiles(str(tmp_path / "n"), limit=1 << 20), [], 0
    for number in range(100):
        node.write(node.end, chunk(number).encode())
        assert sum(path.stat().st_size for path in tmp_path.glob("n/*")) <= 1 << 20
        if number % 9 == 0:
            more, offset = read_files(tmp_path / "n", offset)
            followed += more
    assert followed == list(range(100))
    late = read_files(tmp_path / "n")[0]
    assert late == [None, *range(late[1], 100)] and late[1] < 86

    first, second, *_ = sorted(tmp_path.glob("n/*"))
    second.write_bytes(second.read_bytes()[:60_000])
    assert read_files(tmp_path / "n", int(first.name))[0].count(None) == 1
    shutil.rmtree(tmp_path / "n")
    node.write(node.end, chunk(100).encode())
    assert read_files(tmp_path / "n")[0] == [None, 100]


@pytest.mark.parametrize("seed", range(20))
def test_nodes_are_merged_in_order_however_their_pages_are_cut(seed):
    rng = random.Random(seed)
    places = [(attempt, float(second)) for attempt in range(3) for second in range(40)]
    unread = {Source(str(node)): [] for node in range(3)}
    for place in places:
        rng.choice(list(unread.values())).append(Chunk(*place, 0))
    merged = []
    while due := [source for source, rest in unread.items() if rest and not source.queue]:
        for source in due:
            rest, count = unread[source], rng.randint(1, 9)
            page, unread[source] = rest[:count], rest[count:]
            source.take(
                Page(source.offset, source.offset + len(page), source.offset + len(rest), page), extends=True
            )
        merged += [each[:2] for _, each in merge.ready(list(unread))]
    assert merged == places


def test_lines_are_printed_whole_and_what_all_nodes_say_only_once(capfdbinary):
    batch, nodes = [], [Source("a", "node0"), Source("b", "node1")]
    first, second = (
        Capture(lambda each, node=node: batch.append((node, each)), print, is_only=True, shares_logs=False)
        for node in nodes
    )
    zero, one = first.open(1, "0", b"[0] ", "", shown=True), second.open(1, "1", b"[1] ", "", shown=True)
    zero(b"lost with the rest of ")
    batch[:] = [(nodes[0], Chunk(0, 0.0, merge.IS_GAP))]
    zero(b"its line\nbegun ")
    one(b"\xff whole\nnever ended")
    one(b"")
    zero(b"and ended\n")
    second.open(1, "1", b"[1] ", "", shown=True)(b"next attempt\n")
    first.open(2, "0", b"[0] ", "", shown=True)(b"an error\n")
    first.open(1, "2", b"", "", shown=False)(b"redirected\n")
    for capture in (first, second, first):
        capture.say("a \x1b warning")
    printer = Printer(by_rank=False)
    printer.show(batch)
    printer.close()
    out, err = capfdbinary.readouterr()
    assert out == b"[1] \xff whole\n[1] never ended\n[0] begun and ended\n[1] next attempt\n"
    gap, *rest = err.splitlines()
    assert gap.startswith(b"dlaunch: older output of node0 is gone")
    assert rest == [b"[0] an error", *[b"dlaunch: a \\x1b warning"] * 2]


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        (
            "a.py --api-key S --hf_token=S --apiKey -S --lr 1",
            "a.py --api-key *** --hf_token=*** --apiKey *** --lr 1",
        ),
        ("--env WANDB_API_KEY=S -genv HF_TOKEN S a.py", "--env WANDB_API_KEY=*** -genv HF_TOKEN *** a.py"),
        ("a.py +db.password=S --url https://me:S@host/x", "a.py +db.password=*** --url https://***@host/x"),
        ("""a.py '{"secret": "S"}' 'b.sh --token S'""", """a.py {"secret":*** b.sh --token ***"""),
        ("a.py from-the-environment --x=the-jobs", "a.py *** --x=***"),
        ("--no-auth a.py --max-tokens 5 --use-auth --seed 3", None),
        ("--pass-local-rank token.py big.yaml", None),
    ],
)
def test_secrets_in_a_command_line_are_masked(monkeypatch, typed, shown):
    monkeypatch.setenv("MY_TOKEN", "from-the-environment")
    masked = " ".join(masked_command(shlex.split(typed), [], "the-jobs"))
    assert masked == (shown or typed)


def test_a_long_command_line_is_cut():
    masked = masked_command(["a b " * 100_000] * 1000, [], "")
    assert len("".join(masked)) < 5000 and masked[-1] == "..."
