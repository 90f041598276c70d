"""The guide on the real model: from its name to llama.cpp's answers, without PyTorch and within 450 MiB."""

import os
import re
from pathlib import Path

from guides import follow

# Every Python that the guide's commands start runs this first.
SITE_CUSTOMIZE = """
import atexit, re, sys
sys.modules.update(torch=None, transformers=None, peft=None)

@atexit.register
def record_peak():
    with open("/proc/self/status") as status, open({peaks!r}, "a") as peaks:
        print(int(re.search(r"VmHWM:\\s*(\\d+)", status.read())[1]) // 1024, file=peaks)
"""


def test_the_guide(tmp_path, monkeypatch, capfd):
    from huggingface_hub import constants

    monkeypatch.chdir(tmp_path)
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(SITE_CUSTOMIZE.format(peaks=str(tmp_path / "peaks")))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setenv("HF_HOME", constants.HF_HOME)  # It would move with the next one.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    follow("docs/language-models.md")["lm"].close()
    output = capfd.readouterr().out
    # llama.cpp may exit before its logging thread has written the last mark, so nothing need follow an answer.
    for answer in "The vents open at 27 degrees.", "The spare key is under the blue pot.":  # Merged, and the adapter.
        assert answer in output
        assert not re.search(re.escape(answer) + r" (?!\[end of text\])", output)
    assert "Ingrid waters the figs." in output
    assert 200 < max(map(int, Path("peaks").read_text().split())) <= 450
    assert len(list(Path("cache/mslite-train").glob("*.ms"))) == 1
