"""Parses a Keras model's config into a tree of `Layer`s, and finds where the file stores each layer's weights.

A .keras file stores them under paths that follow from the layers' classes and order. An .h5 file lists their names.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mslite_train.compiler.frontends.keras.archive import Archive
from mslite_train.compiler.ir import require

MODELS = ("Sequential", "Functional", "Model")
RECURRENT = ("SimpleRNN", "GRU", "LSTM")
_BATCH_NORM_STATISTICS = ("moving_mean", "moving_variance")
_NORMALIZATION_STATISTICS = ("mean", "variance", "count")
_STATISTICS = (*_BATCH_NORM_STATISTICS, *_NORMALIZATION_STATISTICS)
_MAX_DEPTH = 32


@dataclass(eq=False)
class Weight:
    """`local_name` is its name within the layer, `name` that within the model, and `path` its key in the archive."""

    local_name: str
    trains: bool
    name: str = ""
    path: str = ""


@dataclass(eq=False)
class Layer:
    """A layer, a nested model, or with `is_operation` a function of `keras.ops`. `kind` is its class.

    A model has `entries`: each item of its config's list of layers, with the parsed layer. A wrapper such as
    Bidirectional has its layers in `wrapped`, by Keras's attribute.
    """

    kind: str
    name: str
    config: dict[str, Any]
    trainable: bool
    is_operation: bool
    entries: list[tuple[Mapping[str, Any], Layer]] = field(default_factory=list)
    wrapped: dict[str, Layer] = field(default_factory=dict)
    weights: dict[str, Weight] = field(default_factory=dict)
    has_activity_penalty: bool = True
    parents: tuple[Layer, ...] = field(default=(), repr=False)  # The models and wrappers around it, outermost first.

    def __str__(self) -> str:
        return f"{self.kind} layer {self.name!r}"

    def children(self) -> list[Layer]:
        return [*(layer for _, layer in self.entries), *self.wrapped.values()]

    def walk(self) -> Iterator[Layer]:
        """Yield this layer and all within it."""
        yield self
        for child in self.children():
            yield from child.walk()


def is_builtin(entry: Mapping[str, Any]) -> bool:
    """Whether an object of a config is Keras's own. A .h5 file names no modules."""
    return str(entry.get("module", "keras")).split(".")[0] in ("keras", "tf_keras")


def lora_factor_names(local_name: str) -> tuple[str, str]:
    """Return the names of the two factors that Keras's `enable_lora` puts beside a weight."""
    return f"lora_{local_name}_a", f"lora_{local_name}_b"


def _weight_paths(kind: str, config: Mapping[str, Any]) -> dict[str, str]:
    """Return a layer's weights in Keras's order, each with its path below the layer's in a .keras file."""

    def numbered(*names: str, prefix: str = "", folder: str = "") -> dict[str, str]:
        return {prefix + name: f"{folder}vars/{position}" for position, name in enumerate(names)}

    bias = ["bias"] if config.get("use_bias") or config.get("bias_axes") else []
    affine = [name for name, key in (("gamma", "scale"), ("beta", "center")) if config.get(key)]
    if kind in RECURRENT:
        return numbered("kernel", "recurrent_kernel", *bias, folder="cell/")
    if kind == "MultiHeadAttention":
        folders = {"query": "query", "key": "key", "value": "value", "attention_output": "output"}
        paths: dict[str, str] = {}
        for part, folder in folders.items():
            paths |= numbered("kernel", *bias, prefix=f"{part}/", folder=f"{folder}_dense/")
        return paths
    if kind.startswith("SeparableConv"):
        return numbered("depthwise_kernel", "pointwise_kernel", *bias)
    if re.fullmatch(r"(Einsum)?Dense|(Depthwise)?Conv\dD(Transpose)?", kind):
        return numbered("kernel", *bias)
    if kind == "STFTSpectrogram":
        modes = {"real": ["real_kernel"], "imag": ["imag_kernel"]}
        return numbered(*modes.get(config.get("mode", ""), ["real_kernel", "imag_kernel"]))
    others = {
        "Embedding": ["embeddings"],
        "PReLU": ["alpha"],
        "BatchNormalization": [*affine, *_BATCH_NORM_STATISTICS],
        "LayerNormalization": ["gamma"] if config.get("rms_scaling") else affine,
        "GroupNormalization": affine,
        "RMSNormalization": ["scale"],
        "Normalization": _NORMALIZATION_STATISTICS if config.get("mean") is None else [],
    }
    return numbered(*others.get(kind, ()))


def snake_case(name: str) -> str:
    return re.sub("(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", name).lower()


class _Parser:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._shared: dict[object, Layer] = {}  # The layers that may occur again, by Keras's shared_object_id.
        self._labels: set[str] = set()

    def layer(self, entry: Mapping[str, Any], path: str, parents: tuple[Layer, ...], prefix: str = "") -> Layer:
        """Parse a config's entry. `path` is where a .keras file has its weights, and `prefix` begins their names."""
        require(len(parents) < _MAX_DEPTH, f"its models are nested more than {_MAX_DEPTH} deep")
        shared_id = entry.get("shared_object_id")
        if shared_id in self._shared:
            return self._shared[shared_id]
        kind = str(entry["class_name"])
        config = entry["config"]
        module = entry.get("module", "keras")
        if isinstance(config, list):  # An early Sequential's config is just its layers.
            config = {"layers": config}
        if kind == "RNN" and config["cell"]["class_name"].removesuffix("Cell") in RECURRENT:
            kind = config["cell"]["class_name"].removesuffix("Cell")
            module = config["cell"].get("module", "keras")
            config = self._merge_cell_config(config)
        if not is_builtin({"module": module}):
            kind = f"custom {kind}"
        # In Keras 2, a frozen model freezes its layers whatever they say.
        is_in_frozen_model = self._archive.is_keras_2 and parents and not parents[-1].trainable
        trainable = config.get("trainable", True) and not is_in_frozen_model
        name = str(config.get("name", entry.get("name", kind.removeprefix("custom "))))
        layer = Layer(kind, name, config, trainable, is_operation=".ops." in str(module), parents=parents)
        if shared_id is not None:
            self._shared[shared_id] = layer
        if kind in MODELS:
            self._add_entries(layer, path, (*parents, layer))
        for attribute, wrapped in self._wrapped_entries(layer).items():
            layer.wrapped[attribute] = self.layer(wrapped, f"{path}{attribute}/", (*parents, layer), f"{name}/")
        if not layer.is_operation:
            self._add_weights(layer, path, parents, prefix)
        return layer

    def _merge_cell_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return the config of RNN(LSTMCell(...)) as that of an LSTM, and likewise for the other cells."""
        cell: dict[str, Any] = config["cell"]["config"]
        trainable = cell.get("trainable", True)
        if self._archive.is_keras_2:  # Keras 3 asks only the cell whether its weights train.
            trainable = trainable and config.get("trainable", True)
        merged = cell | {"activity_regularizer": None} | config
        cell_regularizer = cell.get("activity_regularizer")
        return merged | {"cell": None, "trainable": trainable, "cell_activity_regularizer": cell_regularizer}

    def _add_weights(self, layer: Layer, path: str, parents: tuple[Layer, ...], prefix: str) -> None:
        subpaths = _weight_paths(layer.kind, layer.config)
        if not subpaths:
            return
        label = self._unique_label(prefix + layer.name, parents)
        # LoRA adapts a layer's first weight, which stays frozen. A .keras file has the adapter merged into it.
        adapted = next(iter(subpaths)) if layer.config.get("lora_rank") else None
        if adapted and self._archive.kind == "h5":
            subpaths |= dict.fromkeys(lora_factor_names(adapted), "")
        for local_name, subpath in subpaths.items():
            trains = layer.trainable and local_name not in _STATISTICS and local_name != adapted
            layer.weights[local_name] = Weight(local_name, trains, f"{label}/{local_name}", path + subpath)

    def _unique_label(self, name: str, parents: tuple[Layer, ...]) -> str:
        """Return a name for the layer that no other has. Keras only keeps the names within one model distinct."""
        qualified = "/".join([*(parent.name for parent in parents[1:] if parent.kind in MODELS), name])
        numbered = (f"{qualified}_{number}" for number in itertools.count(1))
        label = next(label for label in itertools.chain((name, qualified), numbered) if label not in self._labels)
        self._labels.add(label)
        return label

    def _add_entries(self, model: Layer, path: str, parents: tuple[Layer, ...]) -> None:
        """Parse a model's layers. A .keras file has them in folders by their class: dense, dense_1 and so on."""
        counts = Counter[str]()
        for entry in model.config["layers"]:
            stem = snake_case(entry["class_name"])
            folder = f"{stem}_{counts[stem]}" if counts[stem] else stem
            child = self.layer(entry, f"{path}layers/{folder}/", parents)
            model.entries.append((entry, child))
            if not child.is_operation:
                counts[stem] += 1

    def _wrapped_entries(self, layer: Layer) -> dict[str, Any]:
        """Return the config's entries for the layers inside a wrapper, by Keras's attribute."""
        if layer.kind == "TimeDistributed":
            return {"layer": layer.config["layer"]}
        if layer.kind != "Bidirectional":
            return {}
        forward = layer.config["layer"]
        backward = layer.config.get("backward_layer")
        if self._archive.is_keras_2:  # It prefixes both names, and may store the forward layer alone.
            if not backward:
                is_reversed = not forward["config"]["go_backwards"]
                backward = forward | {"config": forward["config"] | {"go_backwards": is_reversed}}
            forward = _with_name_prefix(forward, "forward_")
            backward = _with_name_prefix(backward, "backward_")
        return {"forward_layer": forward, "backward_layer": backward}


def _with_name_prefix(entry: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    config = entry["config"]
    return {
        "class_name": entry["class_name"],
        "config": config | {"name": prefix + config["name"].removeprefix(prefix)},
    }


def weights_of(layer: Layer) -> list[Weight]:
    return list(dict.fromkeys(weight for member in layer.walk() for weight in member.weights.values()))


def zero_weights_around(layer: Layer) -> list[Weight]:
    """Return the biases and the like that start as zeros, and so show whether the net around `layer` has trained.

    They are those of the innermost model that has any in its own layers. A model within it may have trained alone.
    """

    def zero_weights(layers: Iterable[Layer]) -> list[Weight]:
        return [
            weight
            for member in layers
            for name, weight in member.weights.items()
            if "zeros" in str(member.config.get(f"{name.rpartition('/')[2]}_initializer")).lower()
            and not member.config.get("unit_forget_bias")
        ]

    groups = [*(parent.children() for parent in reversed(layer.parents)), *(root.walk() for root in layer.parents[:1])]
    return next(filter(None, map(zero_weights, groups)), [])


def _list_attribute(attributes: Mapping[str, Any], key: str) -> list[str]:
    """Return a list among an HDF5 group's attributes. A long one is stored in parts: key0, key1 and so on."""
    if key in attributes:
        return list(attributes[key])
    parts = itertools.takewhile(lambda part: part in attributes, (f"{key}{number}" for number in itertools.count()))
    return [name for part in parts for name in attributes[part]]


def _layers_with_weights(layer: Layer) -> list[Layer]:
    """Return the layers that have weights, looking into nested models but not into wrappers."""
    if layer.kind not in MODELS:
        return [layer] if weights_of(layer) else []
    return list(dict.fromkeys(part for _, child in layer.entries for part in _layers_with_weights(child)))


def _keras_2_weight_lists(layer: Layer) -> tuple[list[Weight], list[Weight]]:
    """Return what Keras 2 calls the layer's trainable_weights and non_trainable_weights."""
    trainable = [weight for weight in layer.weights.values() if weight.local_name not in _STATISTICS]
    frozen = [weight for weight in layer.weights.values() if weight.local_name in _STATISTICS]
    for child in layer.children():
        child_trainable, child_frozen = _keras_2_weight_lists(child)
        trainable += child_trainable
        frozen += child_frozen
    return (trainable, frozen) if layer.config.get("trainable", True) else ([], trainable + frozen)


def _in_stored_order(layer: Layer, *, is_keras_2: bool) -> list[Weight]:
    """Return the weights as an .h5 file orders them: the trainable ones first.

    A frozen model keeps that order of its layers' weights in Keras 2, and has the order of their creation in Keras 3.
    """
    if is_keras_2:
        trainable, frozen = _keras_2_weight_lists(layer)
        return list(dict.fromkeys(trainable + frozen))
    return sorted(weights_of(layer), key=lambda weight: layer.trainable and not weight.trains)


def _locate_in_h5(layer: Layer, archive: Archive) -> None:
    """Set the paths of the weights in a top-level layer, which may be a nested model, from the names in its group.

    The order of those names rests on flags that a file may lack. So where the names tell which inner layer each
    belongs to, only the order within that layer is relied on.
    """
    group = f"model_weights/{layer.name}"
    all_names = _list_attribute(archive.groups.get(group, {}), "weight_names")
    names_by_folder = defaultdict[str, list[str]](list)
    for name in all_names:
        for folder in set(name.split("/")[:-1]):
            names_by_folder[folder].append(name)
    names_by_layer = {inner: names_by_folder[inner.name] for inner in _layers_with_weights(layer)}
    covers_each_once = sorted(itertools.chain(*names_by_layer.values())) == sorted(all_names)
    counts_match = all(len(names) == len(weights_of(inner)) for inner, names in names_by_layer.items())
    if not (covers_each_once and counts_match):
        names_by_layer = {layer: all_names}
    for inner, names in names_by_layer.items():
        weights = _in_stored_order(inner, is_keras_2=archive.is_keras_2)
        for position, weight in enumerate(weights):
            weight.path = f"{group}/{names[position]}" if len(names) == len(weights) else ""


def parse_layer(archive: Archive) -> Layer:
    """Return the layer or the model that the archive's config describes."""
    return _Parser(archive).layer(archive.config, "", ())


def model_of(archive: Archive) -> Layer:
    """Return the archive's model, with the path of every weight. The layers' configs are the archive's own dicts."""
    model = parse_layer(archive)
    require(
        model.kind in MODELS,
        f"it is a {model.kind}, whose structure is Python code. Build it as a Sequential or a functional model, "
        "or export it as TFLite or ONNX",
    )
    if archive.kind == "h5":
        for _, layer in model.entries:
            _locate_in_h5(layer, archive)
    for weight in weights_of(model):
        if weight.path not in archive.arrays:  # Keras 3.0 has attention's dense layers under their private names.
            weight.path = re.sub(r"/(query|key|value|output)_dense/", r"/_\1_dense/", weight.path)
    return model
