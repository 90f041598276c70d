"""Runs the small examples as a user would."""

import re
import subprocess
import sys

import pytest
from support import TESTS


def output_of(name):
    return subprocess.check_output([sys.executable, TESTS.parent / "examples" / name], text=True, timeout=300)


def test_class_weights_find_more_of_the_rare_class():
    plain, weighted = map(float, re.findall(r"faults_found ([\d.]+)", output_of("imbalanced_table.py")))
    assert weighted > max(plain + 0.2, 0.7)


def test_the_pinball_loss_learns_its_quantiles():
    assert float(re.search(r"([\d.]+)%", output_of("numpy_loss.py"))[1]) == pytest.approx(80, abs=4)
