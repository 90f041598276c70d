"""The default number of threads follows the affinity mask and the CPU quota, here those of a made-up /proc."""

import os

import pytest

from mslite_train.system import cgroups, cores

VERSION_1 = "rw - cgroup cgroup rw,cpu,cpuacct"
VERSION_2 = "rw shared:9 - cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("affinity", "groups", "root", "mount", "files", "threads"),
    [
        (4, "", "/", VERSION_2, {}, 4),
        (64, "0::/a", "/", VERSION_2, {"a/cpu.max": "max 100000"}, 8),
        (64, "0::/", "/", VERSION_2, {"cpu.max": "350000 100000"}, 3),
        (2, "0::/", "/", VERSION_2, {"cpu.max": "400000 100000"}, 2),
        (4, "0::/", "/", VERSION_2, {"cpu.max": "20000 100000"}, 1),
        (64, "0::/a/b", "/", VERSION_2, {"a/cpu.max": "200000 100000", "a/b/cpu.max": "500000 100000"}, 2),
        (6, "2:cpu,cpuacct:/\n0::/", "/", VERSION_1, {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "50000"}, 6),
        (6, "2:cpu,cpuacct:/a", "/a", VERSION_1, {"cpu.cfs_quota_us": "150000", "cpu.cfs_period_us": "50000"}, 3),
        (6, "0::/elsewhere", "/a", VERSION_2, {"cpu.max": "100000 100000"}, 6),
    ],
)
def test_default_threads(tmp_path, monkeypatch, affinity, groups, root, mount, files, threads):
    (tmp_path / "cgroup").write_text(groups)
    (tmp_path / "mountinfo").write_text(f"1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:3 {root} {tmp_path}/tree {mount}\n")
    for name, text in files.items():
        path = tmp_path / "tree" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(affinity)))
    assert cores.default_threads(is_tuned=True) == threads
    assert cores.default_threads(is_tuned=False) == 1
