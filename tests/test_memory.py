"""Each loop runs in a process of its own, and reports what malloc has handed out and not got back."""

import pytest
from support import OFFICIAL, run_python

MEASURE = """
import ctypes, gc, sys
import mslite_train as mt
from support import batch, open_model

class Info(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in "arena a b c mapped d e used f g".split()]

def in_use():
    sys._clear_type_cache()  # It fills up slowly with the names of attributes.
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = Info
    info = mallinfo()
    return info.used + info.mapped

def growth(action, rounds):
    for _ in range(rounds // 10):
        action()
    # A leak shows in both halves. The interpreter's table of interned strings may grow once, in either.
    halves = []
    for _ in range(2):
        before = in_use()
        for _ in range(rounds // 2):
            action()
        halves.append(in_use() - before)
    print(2 * min(halves))

model = open_model("regressor_mse_adam")
x, y = batch(model.inputs, 0)

def life():
    with open_model("regressor_mse_adam") as model:
        model.step(x, y, after=lambda node: None)
        model.set_weights(model.get_weights())
        with mt.Model(model.export_bytes()) as exported:
            exported.predict(x)
"""


@pytest.mark.parametrize("loop", ["growth(lambda: model.step(x, y), 20_000)", "growth(life, 500)"])
def test_memory_is_flat(loop):
    done = run_python(MEASURE + loop, PYTHONMALLOC="malloc")
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < (1_000_000 if OFFICIAL else 100_000)
