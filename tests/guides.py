"""Runs a page of the manual as a reader would, in a folder that has only the examples."""

import re
import subprocess
from pathlib import Path

from support import TESTS

ROOT = TESTS.parent
_BLOCK = re.compile(r"^```(python|sh|c)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def follow(page, replacements=None):
    """In the present folder. Gives the names that its Python has defined. Commands that install are left out."""
    Path("examples").symlink_to(ROOT / "examples")
    names, blocks = {}, _BLOCK.findall((ROOT / page).read_text())
    assert blocks
    for language, code in blocks:
        for old, new in (replacements or {}).items():
            code = code.replace(old, new)
        if language == "python":
            exec(compile(code, page, "exec"), names)
        elif language == "c":
            Path("main.c").write_text(code)
        elif not code.startswith("pip "):
            subprocess.run(["sh", "-ec", code], check=True)
    return names
