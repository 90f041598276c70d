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

MAIN = Path(__file__).resolve().with_name("microcontroller_main.c")
COMPILE = "arm-none-eabi-gcc -std=c99 -Wall -Wextra -Werror -pedantic -O2 -I. net.c -lm -o firmware"
BOARD = "-mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16 --specs=rdimon.specs -Wl,--section-start=.vectors=0"
EMULATE = "qemu-system-arm -M mps2-an386 -display none -nic none -semihosting -kernel firmware"


def on_the_board(folder, x):
    x.tofile(folder / "inputs")
    subprocess.run([*COMPILE.split(), *BOARD.split(), MAIN], cwd=folder, check=True)
    subprocess.run(EMULATE.split(), cwd=folder, check=True, timeout=120)
    return np.fromfile(folder / "outputs", np.float32).reshape(len(x), -1)


def main():
    images, labels = load_digits(return_X_y=True)
    images = (images.reshape(-1, 1, 8, 8) / 16).astype(np.float32)
    x, x_test, y, y_test = train_test_split(images, labels, random_state=0)
    with mt.TrainModel(mt.make_trainable(convolutional_net(8, 10), optimizer=mt.Adam(0.01))) as model:
        model.fit(x, y, epochs=5, seed=0)
        x, x_test = x[:400, ..., ::-1], x_test[..., ::-1]
        print(f"Mirrored digits before fine-tuning: {model.evaluate(x_test, y_test)['accuracy']:.1%}")
        model.fit(x, y[:400], epochs=15, seed=0)
        host = model.predict(x_test)
        print(f"After it, on the host: {np.mean(host.argmax(1) == y_test):.1%}")
        for name, options in ("float32", {}), ("int8", {"quantize": "full", "calibration": x}):
            with tempfile.TemporaryDirectory() as folder:
                model.export(Path(folder, "net.c"), **options)
                board = on_the_board(Path(folder), x_test)
            print(
                f"On the Cortex-M4 in {name}: {np.mean(board.argmax(1) == y_test):.1%}, with the host's answer for "
                f"{np.mean(board.argmax(1) == host.argmax(1)):.1%}, and scores within {abs(board - host).max():.6f}"
            )


if __name__ == "__main__":
    main()
