"""A C export's entry points return a status, and its header holds users' text as text."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from api.test_model_sources import source
from export.runners import STRICT, Compiled, in_onnx_runtime

import mslite_train as mt

SIGNATURE = "(int64[n,2] x) => (float[n,2,3] y)"
LOOKUP = source(SIGNATURE, "e = Gather(table, x) y = MatMul(e, w)", table=(10, 4), w=(4, 3))
COMPUTED_LOOKUP = source(SIGNATURE, "i = Add(x, x) e = Gather(table, i) y = MatMul(e, w)", table=(19, 4), w=(4, 3))


@pytest.mark.parametrize(
    ("data", "quantize"),
    [(LOOKUP, False), (LOOKUP, "full"), (COMPUTED_LOOKUP, False)],
    ids=["float", "int8", "computed"],
)
def test_a_token_past_the_table_is_reported(data, quantize):
    calibration = np.arange(10).reshape(5, 2) if quantize else None
    net = Compiled(mt.Model(data).export_bytes(format="c", quantize=quantize, calibration=calibration))
    for bad_token in (10, 5000, -5000, 2**31 - 1):
        net(np.array([[0, bad_token]]))
        assert net.status == 1
    tokens = np.array([[9, 0]])
    np.testing.assert_allclose(net(tokens)[0], in_onnx_runtime(data, tokens)[0], atol=0.1 if quantize else 1e-5)
    assert net.status == 0


def test_a_program_may_ignore_the_status_and_names_stay_text(tmp_path):
    names = ['*/ "; int x; /*', "a\\\n#error ??/", "ü%s"]
    model = mt.TrainModel(mt.make_trainable(source("(float[n,4] x) => (float[n,3] y)", "y = MatMul(x, w)", w=(4, 3))))
    model.set_class_names(names)
    model.export(tmp_path / "net.c")
    Path(tmp_path, "main.c").write_text("""#include <stdio.h>
#include "net.h"
int main(void) {
  static const char *names[] = NET_OUTPUT_CLASS_NAMES;
  float input[NET_INPUT_SIZE] = {0}, output[NET_OUTPUT_SIZE];
  net_predict(input, output);
  printf("%s|%s|%s", names[0], names[1], names[2]);
  return net_predict(input, output) != NET_OK;
}
""")
    subprocess.run(["cc", *STRICT, "main.c", "net.c", "-lm"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"]).decode().split("|") == names
