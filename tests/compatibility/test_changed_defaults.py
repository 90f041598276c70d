"""`changed_defaults_f8f6cd1` has what `changed_defaults` wrote with that release."""

import shutil

import numpy as np
import pytest
from changed_defaults import HERE, RUNS, X, fit, model_of, stem_of

FOLDER = HERE / "changed_defaults_f8f6cd1"


@pytest.mark.parametrize(("kind", "adapted"), RUNS)
def test_its_checkpoint_and_its_weights_open_whole(kind, adapted, tmp_path):
    stem, loaded, resumed = stem_of(kind, adapted), model_of(kind, adapted), model_of(kind, adapted)
    path = shutil.copy(FOLDER / f"{stem}.ckpt", tmp_path)
    loaded.load_weights(FOLDER / f"{stem}.safetensors")
    before = fit(resumed, path, 2)["loss"]
    for model in (loaded, resumed):
        np.testing.assert_allclose(model.predict(X), np.load(FOLDER / "outputs.npz")[stem], atol=1e-5)
    after = fit(model_of(kind, adapted), path, 4)["loss"]
    assert after[:2] == before
    assert len(after) == 4
