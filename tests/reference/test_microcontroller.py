"""Needs MLPerf Tiny's models in ../shared, and Debian's gcc-arm-none-eabi and qemu-user."""

import runpy

import pytest
from support import TESTS


@pytest.mark.parametrize(("name", "route"), [("ResNet-8", "float file"), ("Keyword spotter", "trainable int8 file")])
def test_c_of_a_training_model_meets_the_targets(name, route, tmp_path):
    benchmark = runpy.run_path(TESTS.parent / "benchmarks" / "microcontroller.py")
    results = benchmark["measure"](TESTS.parents[1] / "shared" / "mlperf-tiny", name, route, tmp_path)
    assert benchmark["misses"](name, results) == []
