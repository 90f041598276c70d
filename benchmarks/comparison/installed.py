"""Prints the version of a distribution, and its size on disk with all that it requires."""

import json
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def with_dependencies(name):
    """Return the distribution `name` and all that it requires, directly or not, without extras."""
    distributions = {}
    pending = [name]
    while pending:
        current = canonicalize_name(pending.pop())
        if current in distributions:
            continue
        distributions[current] = metadata.distribution(current)
        for requirement in map(Requirement, distributions[current].requires or ()):
            if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                pending.append(requirement.name)
    return distributions.values()


def files(distribution):
    yield from (Path(file.locate()) for file in distribution.files or ())
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    # An editable install lists only a pointer to its package.
    if origin.get("dir_info", {}).get("editable"):
        for package in distribution.read_text("top_level.txt").split():
            yield from Path(find_spec(package).origin).parent.rglob("*")


def size(name):
    """Return the bytes on disk. Bytecode is left out, since it depends on the installer and on what was imported."""
    paths = {path.resolve() for distribution in with_dependencies(name) for path in files(distribution)}
    return sum(path.stat().st_size for path in paths if path.is_file() and path.suffix != ".pyc")


if __name__ == "__main__":
    print(json.dumps({"version": metadata.version(sys.argv[1]), "bytes": size(sys.argv[1])}))
