"""These run in a process of their own, apart from PyTorch."""

import os
import sys
from pathlib import Path

import pytest

os.environ |= {"KERAS_BACKEND": "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}
sys.path.append(str(Path(__file__).parent))


@pytest.fixture
def in_a_new_folder(tmp_path, monkeypatch):
    """Run the test in an empty folder, with both versions of Keras seeded."""
    import keras  # Not at the top, since the environment has to be set first.
    import tf_keras

    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)
    tf_keras.utils.set_random_seed(0)
