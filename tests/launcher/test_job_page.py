"""`dlaunch status --html`, as Chromium draws it."""

import shutil
from dataclasses import replace

import pytest

from dlaunch.launcher.control.page import document, job_page
from dlaunch.launcher.control.page.timeline import Timeline
from dlaunch.launcher.steps.figures import AttemptSummary, History, Interval
from support.browser import chromium
from support.jobs import ROOT, run
from support.snapshots import CAUSE, training

MARKUP = """</title></pre>"'><img src=x onerror=alert(1)><script>alert(1)</script>&amp;"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture
def show(browser, tmp_path):
    def show(job, **screen):
        document.write(job_page.as_html(job), str(tmp_path / "job.html"))
        browser.open(tmp_path / "job.html", **screen)

    yield show
    assert browser.complaints() == []


def test_nodes_are_aligned_by_their_attempts_and_a_lost_nodes_past_is_kept():
    lost = History(
        [Interval(0, 10, 10, 100, {"0": 0.1}), Interval(1, 30, 5, 50, {"0": 0.2})],
        [AttemptSummary(0, 5, 20, 0, 100, "oom"), AttemptSummary(1, 25, None, 100, 150)],
    )
    late = History(
        [Interval(1, 6, 10, 100, {"1": 0.4})], [AttemptSummary(1, 1, 16, 100, 200, "node-lost", "gone")]
    )
    timeline = Timeline.of([late, lost])
    assert [(each.began, each.ended, each.kind) for each in timeline.attempts] == [
        (5, 20, "oom"),
        (25, 40, "node-lost"),
    ]
    assert [(each.began, each.steps) for each in timeline.pace] == [(10, 100), (30, 100)]
    assert timeline.waiting(4) == {0: {1: 0.1, 3: 0.2}, 1: {3: 0.4}}


def test_time_goes_on_while_no_step_finishes():
    stale, fresh = (History([Interval(0, 2, 8, 100)], [AttemptSummary(0, 1, age=age)]) for age in (9, 59))
    assert Timeline.of([stale, fresh]).seconds == 60
    assert "<td>59s</td>" in job_page.as_html(replace(training(2, 1), histories=[stale, fresh]))


@pytest.mark.parametrize(
    "interval",
    [
        Interval(0, 0, 0, 0),
        Interval(0, -5, 1, 1, {"x": 9, "0": -1}),
        Interval(0, 1e18, 1e-300, 2**62, {"0": 1}),
    ],
)
def test_a_history_that_makes_no_sense_still_gives_a_page(interval):
    histories = [History([interval], [AttemptSummary(0, 0, 0), AttemptSummary(1, 0)])]
    assert "</html>" in job_page.as_html(replace(training(2, 1), histories=histories))


def test_the_curve_rises_where_steps_get_slower_and_attempts_have_their_causes(browser, show):
    show(training(2, 1))
    before, after = browser.boxes("polyline")
    (restart, _) = browser.boxes(".restart")
    assert before["right"] <= restart["left"] + 2 <= after["left"] and after["bottom"] < before["top"]
    grid = dict(zip(browser.each(".labels text"), browser.boxes(".grid"), strict=False))
    assert before["top"] <= grid["100 ms"]["top"] <= before["bottom"]
    assert browser.each(".cause") == [f"exception {CAUSE}", "running "]
    assert browser.each("dd") == ["4,210", "7.25", "138 ms", "12", "93%"]


@pytest.mark.parametrize(
    ("world_size", "slow", "width", "scheme"),
    [(2, 1, 1100, "light"), (16, 11, 360, "dark"), (4096, 1234, 1100, "dark")],
)
def test_the_slow_rank_stands_out_at_any_size(browser, show, world_size, slow, width, scheme):
    show(training(world_size, slow), width=width, scheme=scheme)
    assert browser.each(".labels .warn") == [f"rank {slow}"]
    (label,) = browser.boxes(".labels .warn")
    facts = "[e.textContent, getComputedStyle(e).fill, e.getBoundingClientRect().toJSON()]"
    last = browser.each('.cell[x="98.33%"]', facts)
    ((_, colour, box),) = [cell for cell in last if cell[0].startswith(f"rank {slow} ")]
    assert [cell[1] for cell in last].count(colour) == 1 and box["height"] >= 6
    assert box["top"] <= label["top"] + label["height"] / 2 <= box["bottom"]
    assert len(browser.boxes(".squares i")) == world_size and len(browser.boxes(".squares .warn")) == 1
    assert browser.each(".ranks .warn td:first-child") == [str(slow)]
    assert browser.value("document.documentElement.scrollWidth") <= width
    assert browser.value("document.documentElement.scrollHeight") < 3500
    assert all(box["left"] >= 0 and box["right"] <= width for box in browser.boxes("svg text"))
    background = browser.value("getComputedStyle(document.body).backgroundColor")
    assert background == {"light": "rgb(246, 247, 249)", "dark": "rgb(17, 21, 27)"}[scheme]


def test_a_long_pause_and_much_waiting_leave_the_rest_readable(browser, show):
    intervals = [Interval(0, at, 1, 100, {"0": 0.85, "1": 0.45}) for at in range(30)]
    intervals.append(Interval(0, 30, 20, 1, {"0": 1.0, "1": 0.0}))
    show(replace(training(2, 1), histories=[History(intervals, [AttemptSummary(0, 0, 50)])]))
    assert browser.each(".labels text")[:6] == ["0", "10 ms", "20 ms", "30 ms", "40 ms", "50 ms"]
    assert len(set(browser.each('.cell[x="0.00%"]', "getComputedStyle(e).fill"))) == 2


def test_users_text_stays_text_and_nothing_is_loaded(browser, show):
    job = training(2, 1, host=MARKUP, where=MARKUP, cause=MARKUP + "\x1b[2J\udcff", collective=MARKUP)
    show(replace(job, job_id=MARKUP, program=MARKUP, verdict=MARKUP, problem=MARKUP), width=360)
    assert browser.each("img, script, link, [src], [href]") == []
    assert browser.value("performance.getEntriesByType('resource').length") == 0
    for place in ("head title", ".culprit", ".cause", "pre", "summary", ".state"):
        assert any(MARKUP in text for text in browser.each(place)), place
    assert MARKUP in browser.each(".squares i", "e.title")[0]
    assert browser.value("document.documentElement.scrollWidth") <= 360


def test_a_record_from_before_steps_were_counted_gives_a_page(browser, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    page = tmp_path / "job.html"
    assert "no job of yours" in run("status", "--html", page, expect=1).stderr and not page.exists()
    shutil.copytree(ROOT / "tests/formats/samples/record-1", tmp_path / "dlaunch/jobs")
    assert "--html: cannot write" in run("status", "--html", tmp_path / "absent/job.html", expect=2).stderr
    assert "job 3fa2c1 ended" in run("status", "--html", page).stdout
    browser.open(page)
    assert browser.each("h1") == ["Failed"] and browser.each("svg") == []
    assert browser.each(".ranks .fail .state") == ["exited 1"]
    text = browser.value("document.body.innerText")
    assert "raised ValueError: bad batch" in text and "no collective has advanced" in text
