"""Finds this process's control groups, through which containers and systemd limit its memory and its CPU time.

Both versions are read. Version 1 has a tree of groups for each controller, and version 2 one tree for all.
"""

from __future__ import annotations

from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
_VERSION_2 = ""  # What stands for the controllers of version 2's tree, which lists none.


def folders(controller: str) -> list[Path]:
    """Return the folders of the groups that may limit a resource, such as "cpu": our own, and then its parents."""
    own_groups = {}
    for line in _read_text(_PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        own_groups.update(dict.fromkeys(controllers.split(","), PurePosixPath(group)))
    is_version_1 = controller in own_groups
    own_group = own_groups.get(controller if is_version_1 else _VERSION_2)
    if own_group is None:
        return []
    for line in _read_text(_PROCESS / "mountinfo").splitlines():
        _, _, _, mounted_group, mount_point, *_, file_system, _, options = line.split(" ")
        has_controller = file_system == "cgroup" and controller in options.split(",")
        is_right_tree = has_controller if is_version_1 else file_system == "cgroup2"
        if is_right_tree and own_group.is_relative_to(mounted_group):  # A container mounts only its part of the tree.
            relative = own_group.relative_to(mounted_group)
            return [Path(mount_point, group) for group in (relative, *relative.parents)]
    return []


def read_words(folder: Path, name: str) -> list[str]:
    """Return the words in a group's file, or none if it cannot be read."""
    return _read_text(folder / name).split()


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
