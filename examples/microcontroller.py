"""Fine-tune a net for a sensor that is mounted the wrong way round, and run it on an emulated Cortex-M4.

It needs the `examples` extra, and Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from small_nets import convolutional_net

import mslite_train as mt

SENSOR_SAMPLES = 400
MAIN = Path(__file__).resolve().with_name("microcontroller_main.c")
COMPILE = "arm-none-eabi-gcc -std=c99 -Wall -Wextra -Werror -pedantic -O2 -I. net.c -lm -o firmware"
BOARD = "-mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16 --specs=rdimon.specs -Wl,--section-start=.vectors=0"
EMULATE = "qemu-system-arm -M mps2-an386 -display none -nic none -semihosting -kernel firmware"


def predict_on_board(folder, x):
    """Build firmware from the net.c in `folder`, run it on `x` in the emulator, and return its outputs."""
    x.tofile(folder / "inputs")
    subprocess.run([*COMPILE.split(), *BOARD.split(), MAIN], cwd=folder, check=True)
    subprocess.run(EMULATE.split(), cwd=folder, check=True, timeout=120)
    return np.fromfile(folder / "outputs", np.float32).reshape(len(x), -1)


def agreement(scores, classes):
    """Return the share of the samples whose highest score is that of the given class."""
    return np.mean(scores.argmax(axis=1) == classes)


def main():
    images, labels = load_digits(return_X_y=True)
    images = (images.reshape(-1, 1, 8, 8) / 16).astype(np.float32)
    x, x_test, y, y_test = train_test_split(images, labels, random_state=0)
    source = convolutional_net(side=8, outputs=10)
    with mt.TrainModel(mt.make_trainable(source, optimizer=mt.Adam(0.01))) as model:
        model.fit(x, y, epochs=5, seed=0)

        # The sensor sees every digit mirrored, and has only a few labelled samples.
        x_sensor = np.flip(x[:SENSOR_SAMPLES], axis=-1)
        y_sensor = y[:SENSOR_SAMPLES]
        x_test = np.flip(x_test, axis=-1)
        print(f"Mirrored digits before fine-tuning: {model.evaluate(x_test, y_test)['accuracy']:.1%}")
        model.fit(x_sensor, y_sensor, epochs=15, seed=0)
        host_scores = model.predict(x_test)
        print(f"After it, on the host: {agreement(host_scores, y_test):.1%}")

        export_options = {"float32": {}, "int8": {"quantize": "full", "calibration": x_sensor}}
        for name, options in export_options.items():
            with tempfile.TemporaryDirectory() as folder:
                model.export(Path(folder, "net.c"), **options)
                board_scores = predict_on_board(Path(folder), x_test)
            accuracy = agreement(board_scores, y_test)
            same_answers = agreement(board_scores, host_scores.argmax(axis=1))
            largest_difference = abs(board_scores - host_scores).max()
            print(
                f"On the Cortex-M4 in {name}: {accuracy:.1%}, with the host's answer for {same_answers:.1%}, "
                f"and scores within {largest_difference:.6f}"
            )


if __name__ == "__main__":
    main()
