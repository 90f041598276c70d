"""The layers of a model's config, and where the file has the weights of each."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mslite_train.compiler.frontends.keras.archive import Archive
from mslite_train.compiler.ir import require

MODELS = ("Sequential", "Functional", "Model")
RECURRENT = ("SimpleRNN", "GRU", "LSTM")
_STATISTICS = ("moving_mean", "moving_variance", "mean", "variance", "count")
_DEEPEST = 32


@dataclass(eq=False)
class Weight:
    """`own` is its name within the layer, and `name` that within the model."""

    own: str
    trains: bool
    name: str = ""
    path: str = ""


@dataclass(eq=False)
class Layer:
    """`entries` are those of a model's config, with the layer of each. A wrapper has its layers by attribute."""

    kind: str
    name: str
    config: dict[str, Any]
    trainable: bool
    is_operation: bool
    entries: list[tuple[Mapping[str, Any], Layer]] = field(default_factory=list)
    wrapped: dict[str, Layer] = field(default_factory=dict)
    weights: dict[str, Weight] = field(default_factory=dict)
    has_activity_penalty: bool = True

    def __str__(self) -> str:
        return f"{self.kind} layer {self.name!r}"

    def family(self) -> Iterator[Layer]:
        yield self
        for child in (*(layer for _, layer in self.entries), *self.wrapped.values()):
            yield from child.family()


def is_from_keras(entry: Mapping[str, Any]) -> bool:
    """Whether an object of a config is Keras's own. A .h5 file names no modules."""
    return str(entry.get("module", "keras")).split(".")[0] in ("keras", "tf_keras")


def adapter_of(own: str) -> tuple[str, str]:
    """The names of the two factors that `enable_lora` puts beside a weight."""
    return f"lora_{own}_a", f"lora_{own}_b"


def _variables(kind: str, config: Mapping[str, Any]) -> dict[str, str]:
    """A layer's weights in Keras's order, each with its path below the layer's in a .keras file."""

    def numbered(*names: str, prefix: str = "", folder: str = "") -> dict[str, str]:
        return {prefix + name: f"{folder}vars/{at}" for at, name in enumerate(names)}

    bias = ["bias"] * bool(config.get("use_bias") or config.get("bias_axes"))
    affine = [name for name, key in (("gamma", "scale"), ("beta", "center")) if config.get(key)]
    if kind in RECURRENT:
        return numbered("kernel", "recurrent_kernel", *bias, folder="cell/")
    if kind == "MultiHeadAttention":
        parts = {"query": "query", "key": "key", "value": "value", "attention_output": "output"}
        found = (numbered("kernel", *bias, prefix=f"{a}/", folder=f"{b}_dense/") for a, b in parts.items())
        return {name: path for part in found for name, path in part.items()}
    if kind.startswith("SeparableConv"):
        return numbered("depthwise_kernel", "pointwise_kernel", *bias)
    if re.fullmatch(r"(Einsum)?Dense|(Depthwise)?Conv\dD(Transpose)?", kind):
        return numbered("kernel", *bias)
    others = {
        "Embedding": ["embeddings"],
        "PReLU": ["alpha"],
        "BatchNormalization": [*affine, *_STATISTICS[:2]],
        "LayerNormalization": ["gamma"] if config.get("rms_scaling") else affine,
        "GroupNormalization": affine,
        "RMSNormalization": ["scale"],
        "Normalization": _STATISTICS[2:] if config.get("mean") is None else [],
    }
    return numbered(*others.get(kind, ()))


def _snake_case(name: str) -> str:
    return re.sub("(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", name).lower()


class _Parser:
    def __init__(self, archive: Archive) -> None:
        self._archive, self._shared, self._names = archive, dict[object, Layer](), set[str]()

    def layer(self, entry: Mapping[str, Any], path: str, parents: tuple[Layer, ...], prefix: str = "") -> Layer:
        """`path` is where a .keras file has it, unless it is shared and has come before."""
        require(len(parents) < _DEEPEST, f"its models are nested more than {_DEEPEST} deep")
        if (key := entry.get("shared_object_id")) in self._shared:
            return self._shared[key]
        kind, config, module = str(entry["class_name"]), entry["config"], entry.get("module", "keras")
        config = {"layers": config} if isinstance(config, list) else config
        if kind == "RNN" and (cell := config["cell"])["class_name"].removesuffix("Cell") in RECURRENT:
            kind, module = cell["class_name"].removesuffix("Cell"), cell.get("module", "keras")
            # Keras 3 asks only the cell whether its weights train.
            trains = cell["config"].get("trainable", True)
            trains &= config.get("trainable", True) or not self._archive.is_keras_2
            per_step = cell["config"].get("activity_regularizer")
            config = cell["config"] | {"activity_regularizer": None} | config
            config |= {"cell": None, "trainable": trains, "cell_activity_regularizer": per_step}
        is_own = is_from_keras({"module": module})
        # In Keras 2, a frozen model freezes its layers whatever they say.
        thawed = not (self._archive.is_keras_2 and parents) or parents[-1].trainable
        name, trainable = str(config.get("name", entry.get("name", kind))), config.get("trainable", True) and thawed
        layer = Layer(kind if is_own else f"custom {kind}", name, config, trainable, ".ops." in str(module))
        if key is not None:
            self._shared[key] = layer
        self._add_children(layer, path, (*parents, layer))
        variables = _variables(layer.kind, config) if not layer.is_operation else {}
        label = self._label(prefix + name, parents) if variables else ""
        # A .keras file has the adapter merged into the weight, and a .h5 file beside it. The weight stays frozen.
        adapted = next(iter(variables), None) if config.get("lora_rank") else None
        if adapted and self._archive.kind == "h5":
            variables |= dict.fromkeys(adapter_of(adapted), "")
        for own, below in variables.items():
            trains = trainable and own not in _STATISTICS and own != adapted
            layer.weights[own] = Weight(own, trains, f"{label}/{own}", path + below)
        return layer

    def _label(self, name: str, parents: tuple[Layer, ...]) -> str:
        """Only the layers of one model need to have different names."""
        qualified = "/".join([*(parent.name for parent in parents[1:] if parent.kind in MODELS), name])
        numbered = (f"{qualified}_{number}" for number in itertools.count(1))
        self._names.add(label := next(n for n in itertools.chain((name, qualified), numbered) if n not in self._names))
        return label

    def _add_children(self, layer: Layer, path: str, parents: tuple[Layer, ...]) -> None:
        config, counts = layer.config, Counter[str]()
        for entry in config["layers"] if layer.kind in MODELS else ():
            folder = _snake_case(entry["class_name"])
            below = f"{path}layers/{folder}{f'_{counts[folder]}' * bool(counts[folder])}/"
            layer.entries.append((entry, child := self.layer(entry, below, parents)))
            counts[folder] += not child.is_operation
        wrapped = {"layer": config["layer"]} if layer.kind == "TimeDistributed" else {}
        if layer.kind == "Bidirectional":
            wrapped = {"forward_layer": config["layer"], "backward_layer": config.get("backward_layer")}
        for attribute, entry in wrapped.items():
            if layer.kind == "Bidirectional" and self._archive.is_keras_2:
                own, side = (entry or config["layer"])["config"], attribute.removesuffix("layer")
                changes = {"name": side + own["name"].removeprefix(side)}
                changes |= {} if entry else {"go_backwards": not own["go_backwards"]}
                entry = {"class_name": (entry or config["layer"])["class_name"], "config": own | changes}
            layer.wrapped[attribute] = self.layer(entry, f"{path}{attribute}/", parents, f"{layer.name}/")


def weights_of(layer: Layer) -> list[Weight]:
    return list(dict.fromkeys(weight for member in layer.family() for weight in member.weights.values()))


def _listed(attributes: Mapping[str, Any], key: str) -> list[str]:
    """A long list is stored in numbered parts."""
    parts = itertools.takewhile(attributes.__contains__, (f"{key}{number}" for number in itertools.count()))
    return [name for part in ([key] if key in attributes else parts) for name in attributes[part]]


def _parts(layer: Layer) -> list[Layer]:
    """The layers with weights in a model, through any models within."""
    if layer.kind not in MODELS:
        return [layer] if weights_of(layer) else []
    return list(dict.fromkeys(part for _, child in layer.entries for part in _parts(child)))


def _in_stored_order(layer: Layer, *, is_keras_2: bool) -> list[Weight]:
    """Those that train come first. A frozen model lists its layers' as they would, or in Keras 3 as they were made."""

    def split(layer: Layer) -> tuple[list[Weight], list[Weight]]:
        own, children = layer.weights.values(), (*(child for _, child in layer.entries), *layer.wrapped.values())
        halves = [([w for w in own if w.own not in _STATISTICS], [w for w in own if w.own in _STATISTICS])]
        halves += map(split, children)
        first, last = ([weight for half in halves for weight in half[side]] for side in range(2))
        return (first, last) if layer.config.get("trainable", True) else ([], first + last)

    if is_keras_2:
        return list(dict.fromkeys(itertools.chain(*split(layer))))
    return sorted(weights_of(layer), key=lambda weight: layer.trainable and not weight.trains)


def _locate_in_h5(layer: Layer, archive: Archive) -> None:
    """Each of a model's own layers lists its weights. Their order rests on flags that a file may lack, so names win."""
    group, parts = f"model_weights/{layer.name}", _parts(layer)
    names, named = _listed(archive.groups.get(group, {}), "weight_names"), defaultdict[str, list[str]](list)
    for name in names:
        for step in set(name.split("/")[:-1]):
            named[step].append(name)
    lists = {part: named[part.name] for part in parts}
    is_clear = sorted(itertools.chain(*lists.values())) == sorted(names)
    if not is_clear or any(len(own) != len(weights_of(part)) for part, own in lists.items()):
        lists = {layer: names}
    for part, own in lists.items():
        weights = _in_stored_order(part, is_keras_2=archive.is_keras_2)
        for at, weight in enumerate(weights):
            weight.path = f"{group}/{own[at]}" if len(own) == len(weights) else ""


def model_of(archive: Archive) -> Layer:
    model = _Parser(archive).layer(archive.config, "", ())
    require(
        model.kind in MODELS,
        f"it is a {model.kind}, whose structure is Python code. Build it as a Sequential or a functional model, "
        "or export it as TFLite or ONNX",
    )
    for _, layer in model.entries if archive.kind == "h5" else ():
        _locate_in_h5(layer, archive)
    for weight in weights_of(model):  # Keras 3.0 has these under their private names.
        private = re.sub(r"/(query|key|value|output)_dense/", r"/_\1_dense/", weight.path)
        weight.path = weight.path if weight.path in archive.arrays else private
    return model
