"""A few of the files that benchmarks/published_models.py checks. They are downloaded from their makers' wheels."""

import runpy

import pytest
from support import TESTS

BENCHMARK = runpy.run_path(str(TESTS.parent / "benchmarks/published_models.py"))
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("label", "runtime"),
    [
        ("mediapipe/selfie_segmentation.tflite", "litert"),  # Float16 weights, metadata, labels and a custom operator.
        ("microwakeword/hey_jarvis.tflite", "litert"),  # Int8, with variables.
        ("silero/silero_vad.onnx", "onnx_runtime"),  # Weights in the branches of an If, and a state.
    ],
)
def test_it_predicts_trains_and_goes_back_in_its_place(label, runtime, tmp_path):
    BENCHMARK["download"](tmp_path, [label.partition("/")[0]])
    file = BENCHMARK["PublishedFile"](tmp_path / label, label, BENCHMARK[f"run_in_{runtime}"])
    file.check_predicts()
    file.check_trains()
    file.check_goes_back()
