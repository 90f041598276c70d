"""`make_autoencoder`: an anomaly detector for a table's rows or windows, which learns from normal samples alone.

Its net standardizes some features of a sample, and learns to restore them from a noisy copy. That pulls any sample
towards the normal ones. The output is how far it was pulled: the mean squared difference.
"""

from __future__ import annotations

from collections.abc import Sequence

from mslite_train.api import layers as L
from mslite_train.api.authoring import make_trainable
from mslite_train.api.layers.layer import Tensor
from mslite_train.arguments import check_integer
from mslite_train.compiler.optimizers import Adam, Optimizer
from mslite_train.errors import InputError
from mslite_train.formats.msfile.manifest import ANOMALY_LOSS

LEARNING_RATE = 0.003
_NOISE = 0.5  # In standard deviations of a feature.
_WIDTHS = (32, 64)  # The least and the most units of the hidden layer.
_MIN_WINDOW_WITH_SPECTRUM = 16
_MAX_FRAME = 32
_PARTS = 4  # A window's course is the means of so many parts.


def make_autoencoder(
    sample_shape: Sequence[int], *, optimizer: Optimizer | None = None, batch_size: int = 32, seed: int | None = None
) -> bytes:
    """Return the bytes of a .ms training model that gives an anomaly score for each sample of a table.

    `sample_shape` is (columns,), or (window, columns). The model takes the numbers as they stand, and no labels.
    `fit` needs validation data, from whose scores it sets the model's `threshold`.
    """
    net = autoencoder(sample_shape, seed)
    return make_trainable(net, loss=ANOMALY_LOSS, optimizer=optimizer or Adam(LEARNING_RATE), batch_size=batch_size)


def autoencoder(sample_shape: Sequence[int], seed: int | None) -> L.Model:
    """Return the net of `make_autoencoder`."""
    if not isinstance(sample_shape, Sequence) or len(sample_shape) not in (1, 2):
        raise InputError(
            "An autoencoder is for a table: sample_shape must be (columns,) or (window, columns). "
            f"Got {sample_shape!r}."
        )
    shape = tuple(check_integer("Each size of sample_shape", size, 1) for size in sample_shape)
    readings = L.Input(shape, name="readings")
    features = L.Normalization()(readings)
    if len(shape) == 2:
        features = _window_features(features, shape[0])
    count = features.shape[-1]
    noisy = L.GaussianNoise(_NOISE)(features)
    width = min(max(2 * count, _WIDTHS[0]), _WIDTHS[1])
    # A tanh is bounded, so a sample far out is never restored, in whatever direction it lies.
    from_all = L.Dense(count)(L.Dense(width, "tanh")(noisy))
    # A feature that no other explains passes by with a factor of its own, or its error would drown the others'.
    factors = L.DepthwiseConv1D(1, use_bias=False, depthwise_initializer="zeros")
    from_itself = L.Flatten()(factors(L.Reshape((1, count))(noisy)))
    errors = features - (from_all + from_itself)
    squares = L.Reshape((count, 1))(errors * errors)
    return L.Model(readings, L.GlobalAveragePooling1D(name="score")(squares), seed=seed)


def _window_features(x: Tensor, length: int) -> Tensor:
    """Return each column's course, extremes and spectrum, standardized.

    The readings themselves would not do: a machine that has stopped gives a flat line, which is the easiest to restore.
    """
    parts = [L.Flatten()(x)]
    if length >= _MIN_WINDOW_WITH_SPECTRUM:
        frame = min(1 << (length.bit_length() - 2), _MAX_FRAME)
        spectra = L.STFTSpectrogram(mode="magnitude", frame_length=frame, frame_step=frame // 4, trainable=False)(x)
        parts = [
            L.Flatten()(L.AveragePooling1D(length // _PARTS)(x)),
            L.GlobalMaxPooling1D()(x),
            L.GlobalMaxPooling1D()(-x),
            L.GlobalAveragePooling1D()(spectra),
        ]
    features: Tensor = L.Normalization()(L.Concatenate()(parts)) if len(parts) > 1 else parts[0]
    return features
