import pytest

from dlaunch.launcher import cgroups


@pytest.mark.parametrize(
    ("group", "mount", "expected"),
    [
        ("0::/a/b", "/ /cg rw - cgroup2 cgroup2 rw", ["/cg/a/b", "/cg/a", "/cg"]),
        ("0::/\n3:cpu,cpuacct:/docker/x", "/docker/x /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct", ["/cg/cpu"]),
        ("3:memory:/x", "/ /cg/memory rw - cgroup cgroup rw,memory", []),
    ],
)
def test_a_limit_is_looked_for_in_our_group_and_above(tmp_path, group, mount, expected):
    (tmp_path / "cgroup").write_text(group)
    (tmp_path / "mountinfo").write_text(f"30 20 0:26 {mount}\n")
    assert list(cgroups.folders("cpu", str(tmp_path))) == expected


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "450000 100000"}, 4),
        ({"cpu.max": "5000 100000"}, 1),
        ({"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, 64),
        ({"cpu.cfs_quota_us": "200000", "cpu.cfs_period_us": "100000"}, 2),
    ],
)
def test_a_quota_caps_the_usable_cpus(tmp_path, monkeypatch, files, cpus):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "folders", lambda controller: [str(tmp_path)])
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(64)))
    assert cgroups.usable_cpus() == cpus
