"""Runs the small examples as a user would."""

import re
import subprocess
import sys

import numpy as np
import pytest
from support import TESTS


def output_of(name):
    return subprocess.check_output([sys.executable, TESTS.parent / "examples" / name], text=True, timeout=300)


def test_class_weights_find_more_of_the_rare_class():
    plain, weighted = map(float, re.findall(r"faults_found ([\d.]+)", output_of("imbalanced_table.py")))
    assert weighted > max(plain + 0.2, 0.7)


def test_the_pinball_loss_learns_its_quantiles():
    assert float(re.search(r"([\d.]+)%", output_of("numpy_loss.py"))[1]) == pytest.approx(80, abs=4)


def test_the_cortex_m4_gives_the_hosts_answers():
    text = output_of("microcontroller.py")
    before, after = map(float, re.findall(r"([\d.]+)%", text)[:2])
    real, whole = np.float64(re.findall(r"([\d.]+)%, with the host's answer for ([\d.]+)%.* ([\d.]+)", text))
    assert after > max(before + 20, 90)
    assert real == pytest.approx([after, 100, 0], abs=1e-4)
    assert whole[:2] == pytest.approx([after, 100], abs=1)
