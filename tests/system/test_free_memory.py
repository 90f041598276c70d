"""What is free is the least of what the machine and the process's cgroups have, where page cache counts as free."""

import pytest

from mslite_train.system import cgroups, memory

MIB = 2**20
MEMINFO = "MemFree: 102400 kB\nMemAvailable: 819200 kB\nHugePages_Total: 0\nSwapFree: 51200 kB\n"
VERSION_1 = {
    "memory.limit_in_bytes": 500 * MIB,
    "memory.usage_in_bytes": 450 * MIB,
    "memory.memsw.limit_in_bytes": 510 * MIB,
    "memory.memsw.usage_in_bytes": 450 * MIB,
    "memory.stat": f"active_file 1\ntotal_active_file {100 * MIB}\ntotal_inactive_file {150 * MIB}\n",
}
VERSION_2 = {
    "memory.max": 500 * MIB,
    "memory.current": 450 * MIB,
    "memory.swap.max": 10 * MIB,
    "memory.swap.current": 0,
    "memory.stat": f"file {400 * MIB}\nactive_file {100 * MIB}\ninactive_file {150 * MIB}\n",
}
NO_LIMIT = {"memory.max": "max", "memory.current": 450 * MIB}


@pytest.mark.parametrize(
    ("groups", "resident", "at_most"),
    [([], 800, 850), ([NO_LIMIT], 800, 850), ([VERSION_1], 300, 310), ([NO_LIMIT, VERSION_2, {}], 300, 310)],
)
def test_free_memory(groups, resident, at_most, tmp_path, monkeypatch):
    (tmp_path / "meminfo").write_text(MEMINFO)
    folders = [tmp_path / str(depth) for depth in range(len(groups))]
    for folder, files in zip(folders, groups, strict=True):
        folder.mkdir()
        for name, content in files.items():
            (folder / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(cgroups, "folders", lambda controller: folders)
    assert memory.free_memory()[:2] == (resident * MIB, at_most * MIB)
