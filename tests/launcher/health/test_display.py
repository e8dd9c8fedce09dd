import io
import itertools
import json
import re
import time
from html.parser import HTMLParser

import pytest
from rich.console import Console

from dlaunch.launcher.control.page import document
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.health.display import page, summary
from dlaunch.launcher.health.display.progress import ProgressDisplay
from dlaunch.launcher.health.display.terminal import show
from dlaunch.launcher.health.findings import Check, CheckProgress, Findings, Link, findings_json

ODD = '<script>"&[red]:smile:\x1b[2J\x1b]0;x\x07\u202e\udcff\r\né'


def cluster(size, name="node{}"):
    """The first host cannot reach the last, and the way back is slow."""
    hosts = [name.format(number) for number in range(size)]
    pairs = itertools.permutations(hosts, 2) if size <= 40 else itertools.pairwise(hosts)
    links = {ends: Link(*ends, "ok", 1e-4, 2.0**31) for ends in pairs}
    links[hosts[0], hosts[-1]] = Link(hosts[0], hosts[-1], "broken", detail="no route", fault="no-route")
    links[hosts[-1], hosts[0]] = Link(hosts[-1], hosts[0], "slow", 1e-4, 2.0**20)
    checks = [Check("memory", host, "ok", f"{number} GiB free") for number, host in enumerate(hosts)]
    return Findings(hosts, checks, list(links.values()))


def odd_findings():
    checks = [Check(ODD, ODD, "fail", ODD, ODD), Check(ODD, "b", "ok", f"`{ODD}`")]
    links = [Link(ODD, "b", "broken", detail=ODD)]
    return Findings([ODD, "b"], checks, links, [ODD], [[ODD, "b"]], [ODD], [[ODD, "b"]])


def shown(findings, width=80, **options):
    console = Console(file=io.StringIO(), width=width, **options)
    show(findings, console)
    return console.file.getvalue()


class Page(HTMLParser):
    def __init__(self, findings):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page.as_html(findings))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_json_has_the_promised_fields():
    findings = Findings(["a", "b"], [Check("links", "a", "fail", "cut", "mend")], bad_links=[["a", "b"]])
    promised = {
        "version": 1,
        "status": "fail",
        "bad_nodes": [],
        "bad_links": [["a", "b"]],
        "slow_nodes": [],
        "slow_links": [],
        "checks": [{"name": "links", "host": "a", "status": "fail", "detail": "cut", "fix": "mend"}],
    }
    assert json.loads(findings_json(findings)).items() >= promised.items()
    assert json.loads(findings_json(odd_findings()).encode("ascii"))["bad_nodes"] == [ODD]


def test_like_results_share_a_row_and_each_problem_has_its_fix():
    hosts = [f"node{number}" for number in range(12)]
    checks = [Check("disk", "node1", "fail", "full", "Free some space.")]
    checks += [Check("memory", host, "ok", f"{len(host)} GiB free") for host in hosts]
    checks += [Check("name", host, "warn", f"{host} is unknown", f"Add {host}.") for host in hosts[1:]]
    checks += [Check("gpu", "node0", "skip", "no driver")]
    assert shown(Findings(hosts, checks, seconds=2)).splitlines() == [
        "ok    memory  all 12      5 GiB free (on node0)",
        "skip  gpu     node0       no driver",
        "warn  name    node[1-11]  HOST is unknown",
        "      fix: Add HOST.",
        "fail  disk    node1       full",
        "      fix: Free some space.",
        "",
        "Unhealthy: 1 failed, 11 warnings, 12 passed, 1 skipped on 12 hosts in 2s",
    ]


def test_a_flood_of_one_problem_is_cut_short_and_counted():
    checks = [Check("disk", f"n{number}", "fail", f"{number}% free", "Tidy.") for number in range(50)]
    text = shown(Findings([check.host for check in checks], checks))
    assert text.count("fix: Tidy.") == 10 and "and 40 more" in text


def test_a_command_in_a_fix_is_not_broken_over_lines():
    command = "`mount -o remount,size=8G /dev/shm`"
    findings = Findings(["a"], [Check("shm", "a", "warn", "small", f"{'word ' * 10}{command}")])
    assert command in shown(findings)


@pytest.mark.parametrize(
    ("hosts", "words"),
    [
        ("n1 n2 n3 n7 login", "n[1-3,7], login"),
        ("n08 n09 n10", "n08, n09, n10"),
        ("a b c d e", "a, b, c, d and 1 more"),
    ],
)
def test_host_lists_are_short(hosts, words):
    assert summary.host_list(hosts.split(), ["another"]) == words


@pytest.mark.parametrize("size", [2, 4, 7, 8, 9, 32, 40, 200])
@pytest.mark.parametrize("name", ["node{}", "gpu-worker-pool-a-{}.cluster.example.org"])
def test_the_matrix_fits_80_columns_and_needs_no_colour(size, name):
    text = shown(cluster(size, name))
    matrix = text.split("\n\n")[1].splitlines()
    assert "\x1b" not in text and max(map(len, matrix)) <= 80 and len(matrix) <= 40
    first, *_, last = matrix[2:-1]
    assert first.split()[-1] in ("BROKEN", "X")
    assert {"*1.0", "s"} & set(last.split())


def test_colour_adds_nothing_but_colour():
    coloured = shown(cluster(4), force_terminal=True, color_system="standard", no_color=False)
    assert re.search(r"\x1b\[1;31m +BROKEN", coloured)
    assert re.sub(r"\x1b\[[0-9;]*m", "", coloured) == shown(cluster(4))


@pytest.mark.parametrize("width", [20, 80])
def test_names_and_messages_stay_text_on_a_terminal(width):
    text = shown(odd_findings(), width)
    assert '<script>"&[red]:smile:' in text
    assert text.replace("\n", "").isprintable()


def test_a_terminal_without_unicode_gets_question_marks():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    show(Findings(["a"], [Check("disk", "a", "ok", "/données")]), Console(file=stream))
    assert b"/donn?es" in stream.buffer.getvalue()


def test_names_and_messages_stay_text_in_a_page_that_loads_nothing(tmp_path):
    parsed = Page(odd_findings())
    assert '<script>"&[red]:smile:' in parsed.text and "url(" not in parsed.text
    assert not any(tag in ("script", "link") or {"src", "href"} & set(fields) for tag, fields in parsed.tags)
    document.write(page.as_html(odd_findings()), str(tmp_path / "page.html"))
    assert "é" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("size", [2, 40, 200])
def test_the_heat_map_has_a_cell_for_each_link(size):
    findings = cluster(size)
    cells = [fields["class"] for tag, fields in Page(findings).tags if tag == "g"]
    assert (len(cells), cells.count("broken"), cells.count("slow")) == (len(findings.links), 1, 1)


def test_an_unwritable_page_is_refused_and_asking_changes_nothing(tmp_path):
    for path in (tmp_path, tmp_path / "absent" / "page.html", ""):
        with pytest.raises(RequestError, match="--html: cannot write"):
            document.require_writable(str(path))
    (tmp_path / "old.html").write_text("old")
    document.require_writable(str(tmp_path / "old.html"))
    document.require_writable(str(tmp_path / "new.html"))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_names_a_stage_that_hangs_without_flooding_a_log(terminal, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    console = Console(file=io.StringIO(), force_terminal=terminal)
    with ProgressDisplay(console) as display:
        for number in range(100):
            display.update(CheckProgress(f"round {number}", number, 100))
        display.update(CheckProgress("waiting for [red]\x1b[2Jnode3", 0, 0))
        while "waiting for [red]node3" not in console.file.getvalue():
            time.sleep(0.01)
    text = console.file.getvalue()
    assert ("\x1b" in text) == terminal
    assert terminal or text.count("\n") < 10
