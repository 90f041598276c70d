"""`spectrogram_1` has a model whose stored network holds a spectrogram. Run as a program, this writes it."""

from pathlib import Path

from export.test_spectrograms import SOUNDS, assert_close, constants, keyword_net, run, scores

import mslite_train as mt

PATH = Path(__file__).parent / "spectrogram_1" / "keywords.ms"
CONSTANTS = constants(32, 200)


def test_it_predicts_and_exports_with_its_spectrogram():
    model = mt.TrainModel(PATH)
    assert_close(model.predict(SOUNDS), scores(SOUNDS, CONSTANTS))
    assert_close(run(model, "tflite", SOUNDS), scores(SOUNDS, CONSTANTS))


if __name__ == "__main__":
    PATH.write_bytes(mt.make_trainable(keyword_net(CONSTANTS), loss="mse", batch_size=4))
