"""Needs MLPerf Tiny's models in ../shared, and Debian's gcc-arm-none-eabi."""

import runpy

import pytest
from support import TESTS


@pytest.mark.parametrize(("name", "micros_arena"), [("ResNet-8", 55_984), ("Person detector", 103_680)])
def test_c_is_smaller_than_micro_and_gives_its_answers(name, micros_arena, tmp_path):
    measure = runpy.run_path(TESTS.parent / "benchmarks" / "microcontroller.py")["measure"]
    results = measure(TESTS.parents[1] / "shared" / "mlperf-tiny", name, tmp_path)
    assert results["ram"] + results["stack"] <= micros_arena
    assert results["flash"] < results["published file"]
    assert results["int8 difference from Micro"] <= 1
