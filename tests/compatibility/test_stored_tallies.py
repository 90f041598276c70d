"""`tallies_1` has a checkpoint from within an epoch, with its metrics' counts. Run as a program, this writes it."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from compiler.onnx_text import MLP

import mslite_train as mt

FOLDER = Path(__file__).parent / "tallies_1"
X = np.sin(np.arange(180, dtype=np.float32)).round(2).reshape(45, 4)
Y = np.arange(45) % 2


def fit(**options):
    with mt.TrainModel(FOLDER / "net.ms", threads=1) as model:
        return model.fit(X, Y, seed=1, metrics=["f1", "auc"], verbose=0, **options)


def test_it_resumes_with_the_metrics_of_the_whole_epoch(tmp_path):
    resumed, unbroken = fit(checkpoint=shutil.copy(FOLDER / "run.ckpt", tmp_path)), fit()
    assert resumed["f1"] + resumed["auc"] == pytest.approx(unbroken["f1"] + unbroken["auc"])


if __name__ == "__main__":
    from mslite_train.training import epoch_outputs

    class Cut(Exception):
        def on_batch_end(self, step, logs):
            if step == 3:
                raise self

    pytest.MonkeyPatch().setattr(epoch_outputs, "_MAX_WAITING_BYTES", 250)
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "net.ms").write_bytes(mt.make_trainable(MLP, batch_size=8, num_classes=2))
    with contextlib.suppress(Cut):
        fit(checkpoint=FOLDER / "run.ckpt", checkpoint_every=1, callbacks=[Cut()])
