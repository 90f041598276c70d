"""What a .ms file cannot say of its model. It is JSON in the graph's name, which MindSpore Lite never reads."""

from __future__ import annotations

import base64
import json
import math
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from mslite_train.errors import ModelError
from mslite_train.formats.msfile.constraints import Constraint, constraint_of
from mslite_train.formats.msfile.structure import Graph, Shape
from mslite_train.limits import MAX_FILE_BYTES

PREFIX, VERSION = "mslite-train manifest ", 1
METADATA_KEY = "mslite-train legend"  # In the metadata of other formats.
BINARY = ("binary_cross_entropy", "focal")  # The kinds of loss for which each score is a yes or a no.
DAMAGE_ERRORS = ValueError, TypeError, LookupError, AttributeError, RecursionError, zlib.error


@dataclass(frozen=True)
class Constant:
    """`filter_rank` is the number of a filter's spatial axes. With a `layout`, users see the constant in its first
    part as a shape, with the axes in the order of the second. `penalty` has the factors of the loss's L1 and L2 terms.

    A running variance that is to be the `biased` one has what a step leaves of it, and the size of the sample.
    An `inline` weight stood in a node of its source, where earlier releases took it for a literal.
    """

    role: Literal["parameter", "statistic", "buffer"]
    filter_rank: int = 0
    layout: tuple[Shape, ...] = ()
    penalty: tuple[float, ...] = ()
    biased: tuple[float, ...] = ()
    inline: bool = False


@dataclass(frozen=True)
class Term:
    """One loss, with the fields of `ir.Term`. `options` is JSON of those of a built-in loss that are not defaults."""

    kind: str
    factor: float
    outputs: tuple[str, ...]
    labels: tuple[str, ...]
    value: str
    losses: str | None = None
    counts: str | None = None
    weights: str | None = None
    batch_axis: int = 0
    ignored: int | None = None
    options: str | None = None
    activity: str | None = None


@dataclass(frozen=True)
class Classifier:
    """An output with the classes along `axis`, or a yes or a no in each score.

    With `has_probabilities` it has probabilities, with `has_log_probabilities` their logarithms, and otherwise logits.
    """

    axis: int | None
    has_probabilities: bool
    has_log_probabilities: bool = False

    @property
    def threshold(self) -> float:
        """The score above which a yes is likelier than a no."""
        if self.has_log_probabilities:
            return math.log(0.5)
        return 0.5 if self.has_probabilities else 0.0


@dataclass(frozen=True)
class Quantized:
    """How the source stored an input that now takes real numbers."""

    dtype: str
    scale: float
    zero: int


@dataclass(frozen=True)
class Adapters:
    """`layers` has the name of each adapted layer's weight, by the layer's. The rest is what peft's folder needs."""

    rank: int
    alpha: float
    dropout: float
    layers: Mapping[str, str]
    tied: tuple[str, ...] = ()  # Weights that are an embedding and a dense layer's at once.
    shared: tuple[str, ...] = ()  # Weights that several modules read.
    folded: tuple[str, ...] = ()  # Weights into which the exporter has folded a batch norm.
    bypassed: tuple[str, ...] = ()  # Adapted layers whose weight is used outside of a call of their module.
    modules: tuple[str, ...] = ()  # The paths of the source's modules, as far as it names them.
    state_keys: tuple[str, ...] = ()  # Those of the source's state_dict, if it lists them.
    fan_in_fan_out: bool = False
    loaded: tuple[str, ...] = ()  # The weights besides adapters that load_adapter has set.
    modules_to_save: tuple[str, ...] = ()  # As in the config that was loaded.
    config: Mapping[str, Any] = field(default_factory=dict)  # What that config says of the base and the task.


@dataclass(frozen=True)
class Metadata:
    """What the numbers stand for: each output's classes, a table's columns, and how images were normalized."""

    class_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    columns: tuple[str, ...] = ()
    label_columns: tuple[str, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    def with_new_head(self, output: str, classes: int, *, keep: bool) -> Metadata:
        others, old = {**self.class_names}, self.class_names.get(output, ())
        others.pop(output, None)
        fits = 0 < len(old) <= max(classes, 2)  # A single score stands for two classes.
        names = {output: (*old, *map(unnamed, range(len(old), classes)))} if keep and fits else {}
        return replace(self, class_names=others | names)


def unnamed(number: int) -> str:
    """What a class that was added to named ones is called, until it gets a name."""
    return f"(class {number})"


@dataclass(frozen=True)
class Manifest:
    """Tensors are given by name. docs/reference/formats.md has the format."""

    constants: Mapping[str, Constant]
    batch_axes: Mapping[str, int]
    batch_independent: bool = True
    sized: bool = False
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    detached: tuple[str, ...] = ()
    frozen_rows: Mapping[str, int] = field(default_factory=dict)
    predictions: tuple[str, ...] = ()
    loss: str | None = None
    terms: tuple[Term, ...] = ()
    gradients: Mapping[str, str] = field(default_factory=dict)
    clip_norm: float | None = None
    classifiers: Mapping[str, Classifier] = field(default_factory=dict)
    metadata: Metadata = Metadata()
    regressions: tuple[str, ...] = ()
    dynamic_axes: Mapping[str, tuple[str | None, ...]] = field(default_factory=dict)
    network: str = ""
    origin: str = ""
    quantized: Mapping[str, Quantized] = field(default_factory=dict)
    plain_scales: bool = False
    adapters: Adapters | None = None
    scales: Mapping[str, str] = field(default_factory=dict)
    sizes: str = ""
    constraints: Mapping[str, Constraint] = field(default_factory=dict)
    nonlinear_updates: bool = False  # What an optimizer node gets is no linear function of the gradient.
    # Each setting's value for each group of parameters. Only the nodes decide what a step does.
    optimizer_settings: Mapping[str, tuple[float, ...]] = field(default_factory=dict)

    @property
    def has_frozen_base(self) -> bool:
        """Whether its frozen weights are taken to be many, and to stay as they are."""
        return bool(self.adapters or self.scales)

    @property
    def weights(self) -> list[str]:
        """The parameters and the statistics."""
        return [name for name, constant in self.constants.items() if constant.role != "buffer"]

    def for_inference(self) -> Manifest:
        numbers = tuple(term.outputs[0] for term in self.terms if term.kind in ("mse", "l1", "huber"))
        rest = replace(self, predictions=(), loss=None, terms=(), gradients={}, clip_norm=None, network="", origin="")
        rest = replace(rest, constraints={}, nonlinear_updates=False, optimizer_settings={})
        return replace(rest, regressions=numbers, adapters=None, scales={}, sizes="")

    def attached_to(self, graph: Graph) -> Graph:
        constants = {name: _set_fields(entry) for name, entry in self.constants.items()}
        table = {"version": VERSION, **asdict(self, dict_factory=_with_stored_keys), "constants": constants}
        return replace(graph, name=PREFIX + json.dumps(table, separators=(",", ":")))


_STORED_KEYS = {
    "batch_independent": "rows_apart",
    "metadata": "legend",
    "dynamic_axes": "open_axes",
    "has_probabilities": "chances",
    "has_log_probabilities": "logarithms",
}


def _with_stored_keys(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {_STORED_KEYS.get(name, name): value for name, value in fields}


def _set_fields(entry: Constant) -> dict[str, Any]:
    return {key: value for key, value in vars(entry).items() if value != () and value is not False}


def compress_field(data: bytes) -> str:
    """For a large field."""
    return base64.b64encode(zlib.compress(data)).decode()


def decompress_field(text: str) -> bytes:
    return zlib.decompressobj().decompress(base64.b64decode(text), MAX_FILE_BYTES)


def _typed(value: Any, *kinds: type | None) -> Any:
    if (None if value is None else type(value)) not in kinds:
        raise TypeError(value)
    return value


def _all(values: Any, *kinds: type | None) -> tuple[Any, ...]:
    return tuple(_typed(value, *kinds) for value in _typed(values, list))


def metadata_from(found: Any) -> Metadata:
    """From its JSON. Raises ValueError."""
    try:
        return Metadata(
            {name: _all(classes, str) for name, classes in found.get("class_names", {}).items()},
            *(_all(found.get(key, []), str) for key in ("columns", "label_columns")),
            *(_all(found.get(key, []), int, float) for key in ("mean", "std")),
        )
    except DAMAGE_ERRORS:
        raise ValueError("its class names are damaged") from None


def _term(found: Any, ranks: Mapping[str, int]) -> Term:
    term = Term(**found | {"outputs": _all(found["outputs"], str), "labels": _all(found["labels"], str)})
    parts = filter(None, (term.losses, term.counts, term.weights, term.activity))
    axis_fits = term.losses is None or _typed(term.batch_axis, int) in range(max(ranks[term.losses], 1))
    if not (term.outputs and axis_fits and {*term.outputs, *term.labels, term.value, *parts} <= ranks.keys()):
        raise ValueError(term)
    _typed(term.kind, str), _typed(term.factor, int, float), _typed(term.ignored, int, None)
    _typed(term.options, str, None)
    return term


def _classifier(found: Any, rank: int) -> Classifier:
    axis = None if found["axis"] is None else range(rank)[found["axis"]]
    return Classifier(axis, _typed(found["chances"], bool), _typed(found.get("logarithms", False), bool))


def _constant(found: Any, shape: Shape) -> Constant:
    layout = tuple(_all(part, int) for part in found.get("layout", []))
    entry = Constant(
        **found | {"layout": layout} | {k: _all(found.get(k, []), int, float) for k in ("penalty", "biased")}
    )
    fits = _typed(entry.filter_rank, int) == 0 or len(shape) == max(entry.filter_rank, 2) + 2
    if layout:
        (first, *sizes), order = layout
        fits &= first == -1 and min(sizes) > 0 and not math.prod(shape) % math.prod(sizes)
        fits &= sorted(order) == list(range(len(sizes) + 1))
    _typed(entry.inline, bool)
    fits &= {len(entry.penalty), len(entry.biased)} <= {0, 2} and min(entry.biased[1:], default=1) >= 1
    if entry.role not in ("parameter", "statistic", "buffer") or not fits:
        raise TypeError(found)
    return entry


def _users_rank(entry: Constant, stored: int) -> int:
    return len(entry.layout[1]) if entry.layout else stored


def _quantized(found: Any) -> Quantized:
    return Quantized(_typed(found["dtype"], str), _typed(found["scale"], int, float), _typed(found["zero"], int))


def _adapters(found: Any) -> Adapters:
    alpha, dropout = (_typed(found[key], int, float) for key in ("alpha", "dropout"))
    layers = {layer: _typed(weight, str) for layer, weight in found["layers"].items()}
    lists = "tied", "shared", "folded", "bypassed", "modules", "state_keys", "loaded", "modules_to_save"
    rest: dict[str, Any] = {key: _all(found.get(key, []), str) for key in lists}
    rest["fan_in_fan_out"] = _typed(found.get("fan_in_fan_out", False), bool)
    rest["config"] = _typed(found.get("config", {}), dict)
    return Adapters(_typed(found["rank"], int), alpha, dropout, layers, **rest)


def _scales(found: Any, graph: Graph) -> dict[str, str]:
    tensors = {tensor.name: tensor for tensor in graph.tensors if tensor.constant and not tensor.packed}
    for codes, scales in ((tensors[name], tensors[other]) for name, other in found.items()):
        if any(own not in (1, whole) for own, whole in zip(scales.shape, codes.shape, strict=True)):
            raise ValueError(scales)
    return dict(found)


def _labels(found: Any, rank: int) -> tuple[str | None, ...]:
    if len(labels := _all(found, str, None)) != rank:
        raise ValueError(found)
    return labels


def stored_manifest(graph: Graph) -> Manifest | None:
    """It may name tensors that an export has dropped since. Raises ModelError with a clause."""
    if not graph.name.startswith(PREFIX):
        return None
    ranks = {tensor.name: len(tensor.shape) for tensor in graph.tensors}
    try:
        found = json.loads(graph.name.removeprefix(PREFIX))
        if (version := _typed(found["version"], int)) > VERSION:
            raise ModelError(
                f"its manifest has the newer version {version}, and this is {VERSION}. Upgrade mslite-train"
            )
        shapes = {tensor.name: tensor.shape for tensor in graph.tensors}
        constants = {
            name: _constant(entry, shapes[name]) for name, entry in found["constants"].items() if name in ranks
        }
        trains = found["loss"] in ranks
        return Manifest(
            constants,
            {name: range(ranks[name])[axis] for name, axis in found["batch_axes"].items() if ranks.get(name)},
            _typed(found["rows_apart"], bool),
            _typed(found["sized"], bool),
            {name: (_typed(a, int, float), _typed(b, int, float)) for name, (a, b) in found["ranges"].items()},
            _all(found["detached"], str),
            {name: _typed(row, int) for name, row in found["frozen_rows"].items()},
            _all(found["predictions"], str),
            _typed(found["loss"], str, None),
            tuple(_term(term, ranks) for term in found.get("terms", ()) if trains),
            {name: _typed(tensor, str) for name, tensor in found.get("gradients", {}).items()},
            _typed(found.get("clip_norm"), int, float, None),
            {name: _classifier(c, ranks[name]) for name, c in found.get("classifiers", {}).items() if ranks.get(name)},
            metadata_from(found.get("legend", {})),
            _all(found.get("regressions", []), str),
            {name: _labels(labels, ranks[name]) for name, labels in found.get("open_axes", {}).items()},
            _typed(found.get("network", ""), str),
            _typed(found.get("origin", ""), str),
            {name: _quantized(entry) for name, entry in found.get("quantized", {}).items()},
            _typed(found.get("plain_scales", False), bool),
            _adapters(found["adapters"]) if found.get("adapters") else None,
            _scales(found.get("scales", {}), graph),
            _typed(found.get("sizes", ""), str),
            constraints={
                name: constraint_of(entry, _users_rank(constants[name], ranks[name]))
                for name, entry in found.get("constraints", {}).items()
                if name in constants
            },
            nonlinear_updates=_typed(found.get("nonlinear_updates", False), bool),
            optimizer_settings={
                name: _all(values, int, float) for name, values in found.get("optimizer_settings", {}).items()
            },
        )
    except ModelError:
        raise
    except DAMAGE_ERRORS:
        raise ModelError("its manifest is damaged") from None
