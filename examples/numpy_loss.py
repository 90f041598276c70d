"""Learn an interval that holds 80% of some noisy measurements, with a loss that is written in NumPy.

It needs the `examples` extra.
"""

import numpy as np
from small_nets import dense_net

import mslite_train as mt

QUANTILES = np.array([0.1, 0.9])


def pinball(labels, outputs):
    """Return each sample's quantile loss, which is lowest when the two outputs are the labels' two QUANTILES."""
    error = labels[:, None] - outputs
    return np.maximum(QUANTILES * error, (QUANTILES - 1) * error).mean(axis=1)


def coverage(labels, outputs):
    """A custom metric: the share of the labels that lie between the two outputs."""
    return np.mean((outputs[:, 0] <= labels) & (labels <= outputs[:, 1]))


def main():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (6000, 1))
    y = np.sin(2 * x[:, 0]) + rng.normal(0, 0.1 + 0.2 * np.abs(x[:, 0]))

    source = dense_net(inputs=1, width=32, outputs=2)
    # A loss function is traced, and `labels` gives it an example of the labels' shape and type.
    training_model = mt.make_trainable(source, loss=pinball, labels=y[:1], optimizer=mt.Adam(0.01), clip_norm=1.0)
    with mt.TrainModel(training_model) as model:
        schedule = mt.schedules.cosine(0.01, steps=3000)
        history = model.fit(x, y, epochs=20, validation_split=0.2, schedule=schedule, metrics=[coverage], seed=0)
    print(f"The interval holds {history['val_coverage'][-1]:.1%} of the held-out measurements.")


if __name__ == "__main__":
    main()
