import pytest

from dlaunch.store import StoreError, connect
from dlaunch.store.token import ambient_token, find_token


@pytest.fixture(autouse=True)
def default_file(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".config/dlaunch/token"


def test_nodes_that_race_to_make_the_token_agree_on_one_private_file(default_file, threads):
    assert find_token(None, create=False) is None
    tokens = set(threads.map(lambda _: find_token(None, create=True), range(64)))
    assert tokens == {default_file.read_text().strip()}
    assert default_file.stat().st_mode & 0o777 == 0o600
    assert list(default_file.parent.iterdir()) == [default_file]


def test_xdg_config_home_moves_the_file(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "xdg"))
    assert find_token(None, create=True) == (tmp_path / "xdg/dlaunch/token").read_text().strip()


def test_each_source_overrides_the_one_before(monkeypatch, tmp_path):
    assert ambient_token() == ""
    assert find_token(None, create=True) == ambient_token()
    file = tmp_path / "named"
    file.write_bytes(b"\xef\xbb\xbffrom-file\r\n")
    for variable, value, token in [
        ("DLAUNCH_TOKEN_FILE", str(file), "from-file"),
        ("DLAUNCH_TOKEN", "from-variable\n", "from-variable"),
        ("DLAUNCH_ATTEMPT_TOKEN", "", ""),
    ]:
        monkeypatch.setenv(variable, value)
        assert ambient_token() == token
    assert find_token(str(file), create=False) == "from-file"
    assert find_token(None, create=False) == "from-variable"


def test_connect_finds_the_token_that_the_server_made(serve):
    with connect(serve(token=find_token(None, create=True)).url) as store:
        assert store.add("n", 1) == 1


@pytest.mark.parametrize(
    ("content", "text"),
    [(None, "No such file"), (b" \n", "empty"), (b"a\0b", "not text"), (b"x" * 5000, "over")],
)
def test_a_bad_token_file_is_named(tmp_path, content, text):
    file = tmp_path / "named"
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(StoreError, match=text) as caught:
        find_token(str(file), create=True)
    assert str(file) in str(caught.value)


def test_a_default_file_that_others_can_read_is_refused(default_file):
    find_token(None, create=True)
    default_file.chmod(0o644)
    with pytest.raises(StoreError, match="chmod 600"):
        find_token(None, create=True)


def test_a_home_that_cannot_hold_the_file_is_explained(tmp_path):
    (tmp_path / ".config").write_text("a file in the way")
    with pytest.raises(StoreError, match=r"cannot create.*DLAUNCH_TOKEN"):
        find_token(None, create=True)
