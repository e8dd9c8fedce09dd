import pytest

from dlaunch import DlaunchError, get_flags, set_flags
from dlaunch.collectives import flags
from dlaunch.collectives.flags import UNIFIED_COMM


@pytest.fixture(autouse=True)
def _unset(monkeypatch):
    monkeypatch.setattr(flags, "_overrides", {})
    monkeypatch.delenv(UNIFIED_COMM, raising=False)


def test_the_default_is_unified():
    assert get_flags(UNIFIED_COMM) == get_flags([UNIFIED_COMM]) == {"FLAGS_dynamic_static_unified_comm": True}


@pytest.mark.parametrize(("text", "value"), [("1", True), ("0", False), ("TRUE", True), ("fAlse", False)])
def test_the_environment_takes_four_words_in_any_case(monkeypatch, text, value):
    monkeypatch.setenv(UNIFIED_COMM, text)
    assert get_flags(UNIFIED_COMM)[UNIFIED_COMM] is value


@pytest.mark.parametrize("value", ["", "yes", "2", 2, None, 1.0])
def test_anything_else_is_refused(monkeypatch, value):
    with pytest.raises(DlaunchError, match="must be 1, 0, true or false"):
        set_flags({UNIFIED_COMM: value})
    monkeypatch.setenv(UNIFIED_COMM, str(value))
    with pytest.raises(DlaunchError, match=UNIFIED_COMM):
        get_flags(UNIFIED_COMM)


def test_set_flags_wins_over_the_environment(monkeypatch):
    monkeypatch.setenv(UNIFIED_COMM, "1")
    set_flags({UNIFIED_COMM: False})
    assert get_flags(UNIFIED_COMM) == {UNIFIED_COMM: False}


def test_an_unknown_flag_changes_nothing():
    with pytest.raises(DlaunchError, match="unknown flag 'FLAGS_other'"):
        set_flags({UNIFIED_COMM: False, "FLAGS_other": True})
    assert get_flags(UNIFIED_COMM) == {UNIFIED_COMM: True}
