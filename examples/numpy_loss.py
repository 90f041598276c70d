"""Learn an interval that holds 80% of some noisy measurements, with a loss that is written in NumPy.

It needs the `examples` extra.
"""

import numpy as np
from small_nets import dense_net

import mslite_train as mt

QUANTILES = np.array([0.1, 0.9])


def pinball(labels, outputs):
    error = labels[:, None] - outputs
    return np.maximum(QUANTILES * error, (QUANTILES - 1) * error).mean(axis=1)


def coverage(labels, outputs):
    return np.mean((outputs[:, 0] <= labels) & (labels <= outputs[:, 1]))


def main():
    random = np.random.default_rng(0)
    x = random.uniform(-2, 2, (6000, 1))
    y = np.sin(2 * x[:, 0]) + random.normal(0, 0.1 + 0.2 * np.abs(x[:, 0]))

    data = mt.make_trainable(dense_net(1, 32, 2), loss=pinball, labels=y[:1], optimizer=mt.Adam(0.01), clip_norm=1.0)
    with mt.TrainModel(data) as model:
        schedule = mt.schedules.cosine(0.01, steps=3000)
        history = model.fit(x, y, epochs=20, validation_split=0.2, schedule=schedule, metrics=[coverage], seed=0)
    print(f"The interval holds {history['val_coverage'][-1]:.1%} of the held-out measurements.")


if __name__ == "__main__":
    main()
