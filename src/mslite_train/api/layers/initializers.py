"""Draws a layer's first weights, with the distributions of Keras's initializers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mslite_train.compiler.frontends.keras.sound import WINDOW_MEANS
from mslite_train.compiler.ir import Array, Shape

_TRUNCATED_DEVIATION = 0.87962566103423978  # That of a standard normal distribution that is cut off at -2 and 2.
_SMALL_SCALE = 0.05  # The bound or the deviation of the initializers that do not depend on the weight's shape.


class Fans(NamedTuple):
    """How many inputs each output of a weight has, and how many outputs each input."""

    inputs: int
    outputs: int


_Initializer = Callable[[np.random.Generator, Shape, Fans], Array]


def _truncated_normal(random: np.random.Generator, shape: Shape) -> Array:
    values = random.standard_normal(shape, np.float32)
    while (is_outside := np.abs(values) > 2).any():
        values[is_outside] = random.standard_normal(int(is_outside.sum()), np.float32)
    return values


def _uniform(random: np.random.Generator, shape: Shape, bound: float) -> Array:
    return (random.random(shape, np.float32) - 0.5) * (2 * bound)


def _orthogonal(random: np.random.Generator, shape: Shape, fans: Fans) -> Array:
    rows, columns = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(random.standard_normal((max(rows, columns), min(rows, columns))))
    q = q * np.sign(np.diag(r))  # Without this, the distribution would depend on the conventions of `qr`.
    return np.reshape(q.T if rows < columns else q, shape)


def _variance_scaling(family: str, variance: Callable[[Fans], float]) -> dict[str, _Initializer]:
    def normal(random: np.random.Generator, shape: Shape, fans: Fans) -> Array:
        return _truncated_normal(random, shape) * (math.sqrt(variance(fans)) / _TRUNCATED_DEVIATION)

    return {
        f"{family}_uniform": lambda random, shape, fans: _uniform(random, shape, math.sqrt(3 * variance(fans))),
        f"{family}_normal": normal,
    }


INITIALIZERS: dict[str, _Initializer] = {
    "zeros": lambda random, shape, fans: np.zeros(shape),
    "ones": lambda random, shape, fans: np.ones(shape),
    **_variance_scaling("glorot", lambda fans: 2 / (fans.inputs + fans.outputs)),
    **_variance_scaling("he", lambda fans: 2 / fans.inputs),
    **_variance_scaling("lecun", lambda fans: 1 / fans.inputs),
    "orthogonal": _orthogonal,
    **dict.fromkeys(("random_uniform", "uniform"), lambda random, shape, fans: _uniform(random, shape, _SMALL_SCALE)),
    **dict.fromkeys(("random_normal", "normal"), lambda random, shape, fans: random.normal(0, _SMALL_SCALE, shape)),
    "truncated_normal": lambda random, shape, fans: _truncated_normal(random, shape) * _SMALL_SCALE,
}
_WITHOUT_OPTION = {"mean": "zeros", "variance": "ones", "scale": "ones"}  # The weights whose start cannot be chosen.


def _fans(weight_name: str, shape: Shape) -> Fans:
    if weight_name == "attention_output/kernel":  # It is (heads, head size, *outputs).
        return Fans(math.prod(shape[:2]), math.prod(shape[2:]))
    if weight_name.endswith("/kernel"):  # Attention's other kernels are (inputs, heads, head size).
        return Fans(shape[0], math.prod(shape[1:]))
    if len(shape) < 2:
        return Fans(math.prod(shape), math.prod(shape))
    window = math.prod(shape[:-2])
    return Fans(window * shape[-2], window * shape[-1])


def _fourier_kernel(config: Mapping[str, Any], shape: Shape) -> Array:
    """Return the complex kernel of an STFTSpectrogram, in the shape (frame length, 1, bins)."""
    length, _, bins = shape
    times = np.arange(length).reshape(-1, 1, 1)
    kernel: Array = np.exp(-1j * np.pi * times * np.arange(bins) / (bins - 1))
    if config["window"] is None:
        return kernel
    mean = WINDOW_MEANS[config["window"]]
    window = mean - (1 - mean) * np.cos(2 * np.pi * times / (length if config["periodic"] else length - 1))
    norms = {"density": np.linalg.norm(window), "spectrum": window.sum(), None: 1}
    return np.asarray(kernel * window / norms[config["scaling"]])


def draw_weight(
    random: np.random.Generator, config: Mapping[str, Any], weight_name: str, option_stem: str, shape: Shape
) -> Array:
    """Return the first values of a weight of the layer with that `config`, whose options begin with `option_stem`."""
    if weight_name in ("real_kernel", "imag_kernel"):
        kernel = _fourier_kernel(config, shape)
        return (kernel.real if weight_name == "real_kernel" else kernel.imag).astype(np.float32)
    initializer = config.get(f"{option_stem}_initializer") or _WITHOUT_OPTION[weight_name]
    if isinstance(initializer, str):
        values = np.asarray(INITIALIZERS[initializer](random, shape, _fans(weight_name, shape)), np.float32)
    else:
        values = np.full(shape, initializer["config"]["value"], np.float32)
    if weight_name == "bias" and config.get("unit_forget_bias"):
        values.reshape(4, -1)[1] = 1  # The forget gate is the second of an LSTM's four.
    return values
