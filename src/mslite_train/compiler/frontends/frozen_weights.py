"""Guesses which weights the author of a model meant to keep frozen, for formats that do not mark them.

Those are the constants of signal processing, which their values give away, the base model under peft's adapters,
which the names give away, and the padding row of an embedding.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

import numpy as np

from mslite_train.compiler.frontends.signal_bases import is_signal_basis
from mslite_train.compiler.ir import Array, Value

_LORA_NAME = re.compile(r"(^|[./_])lora_(embedding_)?[AB]($|[./_])")
# The parts of names that peft gives to what it trains.
_ADAPTER_NAME = re.compile(r"(^|[./_])(lora_|(ia3|hada|lokr|b?oft|vera|trainable_tokens)_|modules_to_save[./])")
_WRAPPED_LAYER_NAME = re.compile(r"(^|[./])base_layer[./]")
# How TensorFlow names the lookup of a Keras layer. A converter from PyTorch makes a layer of `tf.gather` itself.
_KERAS_LOOKUP = re.compile(r"(?!.*tf\.(compat\.v1\.)?gather).*/(embedding_lookup|GatherV2)[\d_:;]*(/Identity.*)?")

# The relative errors that float16 and 8-bit integers leave in a basis. Trained weights are off by about 1.
_FLOAT_TOLERANCE = 2e-3
_QUANTIZED_TOLERANCE = 3e-2


def frozen_by_default(
    parameters: Mapping[str, Array],
    *,
    quantized: bool = False,
    biases: Iterable[tuple[str, str]] = (),
    original_names: Mapping[str, str] | None = None,
) -> frozenset[str]:
    """Return the names of the parameters that train only if the user asks for them.

    `biases` pairs the names of each layer's weight and bias. `original_names` has the earlier name of each parameter
    that an exporter renamed.
    """
    tolerance = _QUANTIZED_TOLERANCE if quantized else _FLOAT_TOLERANCE
    with np.errstate(all="ignore"):  # A weight may be huge or infinite.
        bases = {name for name, array in parameters.items() if is_signal_basis(array, tolerance)}
    # A converter gives the layer of a basis a bias of zeros, or of the small number that comes before a logarithm.
    uniform_biases = {
        bias for weight, bias in biases if weight in bases and bias in parameters and not np.ptp(parameters[bias])
    }
    renamed = original_names or {}
    base_model = _base_under_adapters({name: renamed.get(name, name) for name in parameters})
    return frozenset(bases | uniform_biases | base_model)


def is_fixed_basis(weights: Value) -> bool:
    """Whether that float constant is a basis of signal processing, in which rounding would leak between frequencies."""
    with np.errstate(all="ignore"):
        return is_signal_basis(np.asarray(weights.data), _FLOAT_TOLERANCE)


def _base_under_adapters(original_names: Mapping[str, str]) -> set[str]:
    """Return all parameters but the adapters if the model is one of peft's, and otherwise none."""
    adapters = {name for name, original in original_names.items() if _ADAPTER_NAME.search(original)}
    is_from_peft = any(_LORA_NAME.search(name) or _WRAPPED_LAYER_NAME.search(name) for name in original_names.values())
    return original_names.keys() - adapters if adapters and is_from_peft else set()


def find_padding_row(table: Array, node_name: str) -> int | None:
    """Return the index of the row that stands for padding in the embedding table that the named node reads.

    In PyTorch that row starts as zeros and gets no gradient, so it is the table's only row of zeros. Keras has no such
    row: it trains the zeros that a table of pretrained word vectors has for padding.
    """
    if table.ndim != 2 or len(table) < 2 or not table.size or _KERAS_LOOKUP.fullmatch(node_name):
        return None
    candidates = np.flatnonzero(table[:, 0] == 0)
    zero_rows = [row for row in candidates if not table[row].any()]
    return int(zero_rows[0]) if len(zero_rows) == 1 else None
