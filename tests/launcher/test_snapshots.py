"""What --sync sends, how a job's folder is filled and cleared, and what becomes of paths."""

import io
import os
import subprocess
from pathlib import Path

import pytest

from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.remote.sync import listing
from dlaunch.launcher.remote.sync.archive import Archive
from dlaunch.launcher.remote.sync.job_folder import JobFolder, Project
from dlaunch.launcher.remote.sync.manifest import Entry, Manifest
from dlaunch.launcher.remote.sync.paths import Relocation
from dlaunch.launcher.remote.working_folder import WorkingFolder
from support import needs

ODD = os.fsdecode(b"-odd \n\xff*'name")


def write(folder, *names, text="text"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def git(folder, *words):
    settings = ["-c", "user.name=a", "-c", "user.email=a@b", "-c", "protocol.file.allow=always"]
    subprocess.run([needs.program("git"), *settings, *words], cwd=folder, check=True, capture_output=True)


def listed(folder):
    return listing.list_files(str(folder), lambda _: False)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*")}


class Site:
    """A working folder and a host, without the connection between them."""

    def __init__(self, folder, archive):
        self.source, self._archive, self.sent = folder / "source", archive, []
        self.project = Project(str(folder / "host"), "project")
        self.source.mkdir()

    def job(self, name):
        job = JobFolder(self.project, name)
        job.enter("node")
        self.install(job, -1)
        return job, Path(job.path)

    def install(self, job, attempt):
        folder, self.sent = WorkingFolder(str(self.source), str(self.source)), []
        return job.install(self._archive.add_snapshot(folder, listed(self.source))[0], attempt, self._fetch)

    def _fetch(self, digests):
        self.sent += digests
        return io.BytesIO(b"".join(self._archive.tar_of(digests)))


@pytest.fixture
def site(tmp_path):
    archive = Archive()
    yield Site(tmp_path, archive)
    archive.close()


def test_a_subfolder_of_a_repository_sends_what_git_tracks_or_does_not_ignore(tmp_path):
    library, top = tmp_path / "library", tmp_path / "top"
    write(library, "lib.py")
    write(top, "outside.py", "app/tracked.log", "app/deleted.py", "app/moved/file")
    for folder in (library, top):
        git(folder, "init")
        git(folder, "add", ".")
        git(folder, "commit", "-m", "first")
    git(top, "submodule", "add", library, "app/vendor")
    write(top, ".gitignore", text="*.log\ndata/\n")
    write(app := top / "app", ODD, "new/a.py", "new/b.log", "data/big", "vendor/extra.py", "vendor/ignored")
    write(app, "vendor/.gitignore", text="ignored\n")
    (app / "deleted.py").unlink()
    (app / "empty").mkdir()
    (app / "moved").rename(tmp_path / "moved")
    (app / "moved").symlink_to(tmp_path / "moved")
    vendor = {"vendor", "vendor/lib.py", "vendor/extra.py", "vendor/.gitignore"}
    assert set(listed(app)) == {"tracked.log", ODD, "new", "new/a.py", "empty", "moved", *vendor}


def test_outside_a_repository_all_is_sent_but_pipes_and_dlaunchs_own_snapshots(tmp_path):
    write(tmp_path, ".gitignore", ".hidden/file", "text", "__pycache__/a.pyc")
    os.mkfifo(tmp_path / "pipe")
    Project(str(tmp_path / "sync"), "project").make()
    assert set(listed(tmp_path)) == {".gitignore", ".hidden", ".hidden/file", "text"}


def test_past_a_limit_the_largest_folders_and_the_fix_are_named(tmp_path, monkeypatch):
    write(tmp_path, "a.py", "data/big", *(f"many/{number}" for number in range(8)), text="")
    os.truncate(tmp_path / "data" / "big", listing.MOST_BYTES)
    monkeypatch.setattr(listing, "MOST_FILES", 10)
    assert len(listed(tmp_path)) == 12
    write(tmp_path, "a.py")
    with pytest.raises(RequestError, match=r"largest:\ndata/  1 GiB, 1 file\nmany/ (.*\n)+.*\.gitignore"):
        listed(tmp_path)
    write(tmp_path, "data/big", "many/8", text="")
    with pytest.raises(RequestError, match="largest:\nmany/  0 B, 9 files"):
        listed(tmp_path)


def test_modes_times_names_and_links_arrive_and_all_goes_again(site):
    write(site.source, ODD, "bin/run", "../outside")
    (site.source / "bin/run").chmod(0o550)
    links = {"near": "bin/run", "bin/whole": site.source / ODD, "out": "../outside", "broken": "nothing"}
    for name, target in links.items():
        (site.source / name).symlink_to(target)
    job, folder = site.job("job")
    assert files_in(folder) == files_in(site.source) and (folder / ODD).read_text() == "text"
    ours, theirs = (folder / "bin/run").stat(), (site.source / "bin/run").stat()
    assert (ours.st_mode, ours.st_mtime_ns) == (theirs.st_mode, theirs.st_mtime_ns)
    targets = [os.readlink(folder / name) for name in links]
    assert targets == ["bin/run", f"../{ODD}", str(site.source.parent / "outside"), "nothing"]
    assert not job.leave("node") and not folder.exists()


def test_only_what_a_host_lacks_or_has_damaged_is_sent(site):
    write(site.source, "a", "same")
    write(site.source, "b", text="other")
    first, folder = site.job("first")
    assert len(site.sent) == 3  # with the manifest
    with open(folder / "a", "a") as file:
        file.write(" of the first job")
    second, folder = site.job("second")
    assert site.sent == [] and (folder / "a").read_text() == "text"
    for job in (first, second):
        job.leave("node")
    cached = Path(site.project.cache.path(""))
    next(path for path in cached.iterdir() if path.read_text() == "other").write_text("")
    write(site.source, "a", "same", text="new")
    third, folder = site.job("third")
    assert len(site.sent) == 3 == len(os.listdir(cached)) and (folder / "b").read_text() == "other"
    third.leave("node")


def test_a_new_snapshot_replaces_ours_and_spares_what_the_job_wrote(site):
    write(site.source, "code.py", "old/gone.py", "kind", "result", "rewritten")
    job, folder = site.job("job")
    write(folder, "result", "output", "old/__pycache__/gone.cpython-311.pyc", text="the job's")
    (folder / "rewritten").write_text("text")
    os.utime(folder / "rewritten", ns=(0, (site.source / "rewritten").stat().st_mtime_ns + 10**7))
    for name in ("old/gone.py", "kind"):
        (site.source / name).unlink()
    (site.source / "old").rmdir()
    write(site.source, "code.py", "kind/file", "result", "output", text="newer")
    assert sorted(site.install(job, 2)) == ["output", "result"]
    assert files_in(folder) == {"code.py", "kind", "kind/file", "result", "output", "rewritten"}
    write(site.source, "code.py", text="for an attempt that is over")
    site.install(job, 1)
    assert [(folder / name).read_text() for name in ("code.py", "result")] == ["newer", "the job's"]
    assert job.leave("node") and files_in(folder) == {"result", "output", "rewritten"}


def test_a_link_that_the_job_made_never_leads_to_the_originals(site):
    write(site.source, "data/file")
    job, folder = site.job("job")
    (folder / "data").rename(folder / "aside")
    (folder / "data").symlink_to(site.source / "data")
    job.leave("node")
    assert (site.source / "data/file").exists() and (folder / "aside/file").exists()


def test_paths_into_the_working_folder_lead_into_the_snapshot():
    held = {"train.py": Entry("file"), "lib": Entry("folder"), "data": Entry("link", "/mnt")}
    relocation = Relocation(WorkingFolder("/no/home/app", "/no/disk/app"), "/job", Manifest(held))
    words = {
        "/no/home/app/train.py": "/job/train.py",
        "--in=/no/disk/app/data/x": "--in=/job/data/x",
        "/no/home/app/lib/": "/job/lib/",
        "--out=/no/home/app/new": "--out=/no/home/app/new",
        "../shared.yaml": "/no/disk/shared.yaml",
        **{word: word for word in ("", "lib", "a=b", "/no/home/apple/train.py", "http://a/?b=c")},
    }
    request = LaunchRequest(
        command=tuple(words), python=".venv/bin/python", env=("PYTHONPATH=/no/home/app:lib:/x",)
    )
    moved = relocation.of_request(request, ["src"])
    assert moved.command == tuple(words.values())
    assert (moved.python, moved.env) == (
        "/no/home/app/.venv/bin/python",
        ("PYTHONPATH=/job:lib:/x:/job/src",),
    )
