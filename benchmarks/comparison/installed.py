"""Prints the version of a distribution, and its size on disk with all that it requires."""

import json
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def closure(name):
    found, pending = {}, [name]
    while pending:
        if (name := canonicalize_name(pending.pop())) not in found:
            found[name] = metadata.distribution(name)
            requirements = map(Requirement, found[name].requires or ())
            pending += [each.name for each in requirements if not each.marker or each.marker.evaluate({"extra": ""})]
    return found.values()


def files(distribution):
    yield from (Path(file.locate()) for file in distribution.files or ())
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    # An editable install lists only a pointer to its package.
    if origin.get("dir_info", {}).get("editable"):
        for package in distribution.read_text("top_level.txt").split():
            yield from Path(find_spec(package).origin).parent.rglob("*")


def size(name):
    """Without bytecode, which depends on the installer and on what has been imported."""
    paths = {path.resolve() for distribution in closure(name) for path in files(distribution)}
    return sum(path.stat().st_size for path in paths if path.is_file() and path.suffix != ".pyc")


if __name__ == "__main__":
    print(json.dumps({"version": metadata.version(sys.argv[1]), "bytes": size(sys.argv[1])}))
