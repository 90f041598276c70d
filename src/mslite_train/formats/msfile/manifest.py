"""The manifest: facts about a model that the .ms format has no place for, such as which constants are parameters.

It is stored as JSON in the graph's name, which MindSpore Lite never reads. The records below give its fields and their
types, which msgspec checks on reading. docs/reference/formats.md describes the stored form.
"""

from __future__ import annotations

import base64
import json
import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal, TypeAlias, TypeVar

from mslite_train.errors import ModelError
from mslite_train.formats import source_interface
from mslite_train.formats.msfile.composites import CompositeTable, matched_to_tensors
from mslite_train.formats.msfile.constraints import Constraint
from mslite_train.formats.msfile.structure import Graph, Shape, Tensor
from mslite_train.formats.source_interface import SourceInterface
from mslite_train.limits import MAX_FILE_BYTES

MANIFEST_PREFIX = "mslite-train manifest "  # The graph's name is this, followed by the JSON.
VERSION = 1
WINDOWS_VERSION = 1
METADATA_KEY = "mslite-train legend"  # Files of other formats store a `Metadata` under this key.
BINARY_LOSSES = ("binary_cross_entropy", "focal")  # The kinds of loss for which each score is a yes or a no.
REGRESSION_LOSSES = ("mse", "l1", "huber")
ANOMALY_LOSS = "anomaly_score"  # It has no labels. The only output is the loss.
# What Python raises when code decodes damaged data, or uses JSON that has an unexpected structure.
DAMAGE_ERRORS = ValueError, TypeError, LookupError, AttributeError, RecursionError, zlib.error

# The fields whose key in the JSON is not their name.
_STORED_KEYS = {
    "batch_independent": "rows_apart",
    "metadata": "legend",
    "dynamic_axes": "open_axes",
    "has_probabilities": "chances",
    "has_log_probabilities": "logarithms",
}
_FIELD_NAMES = {key: name for name, key in _STORED_KEYS.items()}
# Every release has written these keys, so a manifest without one is damaged, though its field has a default.
_REQUIRED_KEYS = {"rows_apart", "sized", "ranges", "detached", "frozen_rows", "predictions", "loss"}

# msgspec would read a stored 16 into a `float` field as 16.0, and saving the model would then change its bytes.
Number: TypeAlias = int | float
_Record = TypeVar("_Record")


@dataclass(frozen=True)
class Constant:
    """What a constant tensor is for."""

    role: Literal["parameter", "statistic", "buffer"]  # A statistic is a batch norm's running mean or variance.
    filter_rank: int = 0  # For a convolution's filter, the number of its spatial axes.
    # Empty, or (shape, axis order): users see the stored array reshaped to the first and transposed by the second.
    layout: tuple[Shape, ...] = ()
    penalty: tuple[Number, ...] = ()  # Empty, or the factors of the regularizer's L1 and L2 terms.
    # Empty, or for a running variance that must track the biased variance: the share of its old value that a step
    # keeps, and the number of values that a batch has in each channel.
    biased: tuple[Number, ...] = ()
    inline: bool = False  # Whether the source had this weight inside a node. Earlier releases took it for a literal.
    # Empty, or for the mean of a Keras Normalization that the source left unadapted: the name of its variance, and
    # then those of the weights that are zero for as long as the net around it is untrained.
    adapts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Term:
    """One of the losses whose weighted sum is the model's loss. It is `ir.Term`, with tensors given by name."""

    kind: str  # Which loss it is, such as "mse".
    factor: Number  # Its weight in the sum.
    outputs: tuple[str, ...]  # The model's outputs that it reads.
    labels: tuple[str, ...]  # The label inputs that it reads.
    value: str  # The scalar: the sum of `losses` times `weights`, over the sum of `counts` or else their number.
    losses: str | None = None  # The loss of each sample. None if `value` is no such mean.
    counts: str | None = None  # How much each sample adds to the divisor.
    weights: str | None = None  # The sample weights.
    batch_axis: int = 0  # The batch axis of `losses`, `counts` and `weights`.
    ignored: int | None = None  # The label value that does not count.
    options: str | None = None  # JSON of the options of a built-in loss that differ from their defaults.
    activity: str | None = None  # Each sample's activity penalty, whose mean the model's loss also includes.


@dataclass(frozen=True)
class Classifier:
    """How to read an output that scores classes. Its scores are logits unless one of the flags is set."""

    axis: int | None  # The class axis, or None if each score is a yes or a no of its own.
    has_probabilities: bool
    has_log_probabilities: bool = False

    @property
    def threshold(self) -> float:
        """The score above which a yes is likelier than a no."""
        if self.has_log_probabilities:
            return math.log(0.5)
        return 0.5 if self.has_probabilities else 0.0


@dataclass(frozen=True)
class InputQuantization:
    """The quantization parameters that the source model had for an input that now takes floats."""

    dtype: str  # NumPy's name for the integer type.
    scale: Number
    zero: int  # The zero point.


@dataclass(frozen=True)
class Adapters:
    """A model's LoRA adapters. The fields after `layers` are needed only to read and write peft's adapter folder."""

    rank: int
    alpha: Number  # An adapter's output is scaled by alpha / rank.
    dropout: Number  # The dropout rate on an adapter's input.
    layers: Mapping[str, str]  # The name of each adapted layer's weight, by the layer's name.
    tied: tuple[str, ...] = ()  # Weights that an embedding and a dense layer both use.
    shared: tuple[str, ...] = ()  # Weights that several modules read.
    folded: tuple[str, ...] = ()  # Weights into which the exporter has folded a batch norm.
    bypassed: tuple[str, ...] = ()  # Adapted layers whose weight is used outside of a call of their module.
    modules: tuple[str, ...] = ()  # The paths of the source's modules, as far as it names them.
    state_keys: tuple[str, ...] = ()  # The keys of the source's state_dict, if it lists them.
    fan_in_fan_out: bool = False  # peft's flag for layers that store their weight as (inputs, outputs).
    loaded: tuple[str, ...] = ()  # The weights besides adapters that load_adapter has set.
    modules_to_save: tuple[str, ...] = ()  # The entry of this name in the config that load_adapter read.
    config: Mapping[str, Any] = field(default_factory=dict)  # What that config says of the base model and the task.


@dataclass(frozen=True)
class Windows:
    """How a log was cut into the samples that a model was trained on."""

    size: int  # In rows, as `stride` is.
    stride: int
    time_columns: tuple[str, ...] = ()  # The columns in which gaps were looked for.
    max_gap: Number | None = None  # The longest step in time within a window, if the user gave one.
    has_quantities: bool = False  # Whether the labels are numbers to predict, which may change within a window.
    version: int = WINDOWS_VERSION

    def __post_init__(self) -> None:
        _require(self.size > 0 and self.stride > 0)


@dataclass(frozen=True)
class Metadata:
    """What a model's inputs and outputs stand for. It travels with the model into exports and checkpoints."""

    class_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # By the output's name.
    columns: tuple[str, ...] = ()  # The feature columns of the table that the model was trained on.
    label_columns: tuple[str, ...] = ()  # The label columns of that table.
    mean: tuple[Number, ...] = ()  # What was subtracted from images to normalize them.
    std: tuple[Number, ...] = ()  # What they were then divided by.
    windows: Windows | None = None  # None unless the samples were windows over a table.
    sample_rate: int = 0  # For an input that is sound, its samples per second.
    threshold: Number | None = None  # For an anomaly detector, the score above which a sample is an anomaly.

    def with_new_head(self, output: str, classes: int, *, keep: bool) -> Metadata:
        """Return the metadata after `output` has got a new head with that many classes.

        The output's class names are dropped, unless the old classes are to be kept and fit into the new head.
        """
        class_names = dict(self.class_names)
        old_names = class_names.pop(output, ())
        capacity = max(classes, 2)  # A single score stands for two classes.
        if keep and 0 < len(old_names) <= capacity:
            placeholders = [placeholder_class_name(number) for number in range(len(old_names), classes)]
            class_names[output] = (*old_names, *placeholders)
        return replace(self, class_names=class_names)


def placeholder_class_name(number: int) -> str:
    """Return the placeholder name of a class that was added to named ones."""
    return f"(class {number})"


@dataclass(frozen=True)
class Manifest:
    """Everything that is stored about a model beside its graph. Tensors are given by name, also as keys."""

    constants: Mapping[str, Constant]  # The parameters, statistics and buffers. Other constants are literals.
    batch_axes: Mapping[str, int]  # The batch axis of each input and output that has one.
    batch_independent: bool = True  # Whether no sample's result depends on another sample of the batch.
    sized: bool = False  # Whether a dimension besides the batch has gone into a constant, and so cannot change.
    ranges: Mapping[str, tuple[Number, Number]] = field(default_factory=dict)  # The bounds of an integer input.
    detached: tuple[str, ...] = ()  # The tensors at which gradients stop.
    frozen_rows: Mapping[str, int] = field(default_factory=dict)  # For an embedding lookup, the row that never trains.
    predictions: tuple[str, ...] = ()  # In a training model, the outputs of the network itself.
    loss: str | None = None  # In a training model, the total loss.
    terms: tuple[Term, ...] = ()  # The losses that it is the sum of.
    gradients: Mapping[str, str] = field(default_factory=dict)  # The gradient of each parameter.
    clip_norm: Number | None = None  # The limit of the gradients' norm.
    classifiers: Mapping[str, Classifier] = field(default_factory=dict)  # For each output that scores classes.
    metadata: Metadata = Metadata()
    regressions: tuple[str, ...] = ()  # In an export, the outputs that were trained with a regression loss.
    # In an export, for each axis of an input: its name if it is dynamic, or else None.
    dynamic_axes: Mapping[str, tuple[str | None, ...]] = field(default_factory=dict)
    network: str = ""  # Compressed: the network as the source had it, from which exports start.
    origin: str = ""  # Compressed: the config and the HDF5 tree of a Keras source, for an export back to Keras.
    quantized: Mapping[str, InputQuantization] = field(
        default_factory=dict
    )  # For each input that the source had quantized.
    plain_scales: bool = False  # Whether the source's quantized dense layers had one scale each, not one per unit.
    adapters: Adapters | None = None
    scales: Mapping[str, str] = field(default_factory=dict)  # For each frozen int8 weight, the tensor with its scales.
    sizes: str = ""  # Compressed: how a training graph changes with its dynamic dimensions. `sizes.py` reads it.
    constraints: Mapping[str, Constraint] = field(default_factory=dict)  # For each weight that has a Keras constraint.
    # For each setting, such as momentum, its value in each group of parameters. This is only a record: the optimizer
    # nodes decide what a step does.
    optimizer_settings: Mapping[str, tuple[Number, ...]] = field(default_factory=dict)
    composites: CompositeTable | None = None  # None in a file of an earlier release, which had no such table.
    source: SourceInterface | None = None  # In a training model from TFLite or ONNX, the interface of that file.

    @property
    def has_frozen_base(self) -> bool:
        """Whether the model has adapters or int8 weights, so that its frozen weights count as a large, fixed base."""
        return bool(self.adapters or self.scales)

    @property
    def trains_anomaly_score(self) -> bool:
        return any(term.kind == ANOMALY_LOSS for term in self.terms)

    @property
    def weights(self) -> list[str]:
        """The names of the parameters and the statistics."""
        return [name for name, constant in self.constants.items() if constant.role != "buffer"]

    def for_inference(self) -> Manifest:
        """Return the manifest of an inference export, which has nothing that only training needs."""
        regressions = tuple(term.outputs[0] for term in self.terms if term.kind in REGRESSION_LOSSES)
        return replace(
            self,
            regressions=regressions if self.terms else self.regressions,
            predictions=(),
            loss=None,
            terms=(),
            gradients={},
            clip_norm=None,
            network="",
            origin="",
            source=None,
            adapters=None,
            scales={},
            sizes="",
            constraints={},
            optimizer_settings={},
        )

    def attached_to(self, graph: Graph) -> Graph:
        """Return the graph with this manifest stored in its name."""
        stored = {"version": VERSION, **asdict(self, dict_factory=_with_stored_keys)}
        stored["constants"] = {name: _without_empty_fields(constant) for name, constant in self.constants.items()}
        # Not msgspec's encoder, which would write null for the infinities that `ranges` can hold.
        return replace(graph, name=MANIFEST_PREFIX + json.dumps(stored, separators=(",", ":")))


def _with_stored_keys(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {_STORED_KEYS.get(name, name): value for name, value in items}


def _with_field_names(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {_FIELD_NAMES.get(key, key): value for key, value in stored.items()}


def _without_empty_fields(constant: Constant) -> dict[str, Any]:
    return {name: value for name, value in vars(constant).items() if value != () and value is not False}


def compress_field(data: bytes) -> str:
    """Return `data` as base64 of zlib, the form in which the manifest holds its large fields."""
    return base64.b64encode(zlib.compress(data)).decode()


def decompress_field(text: str) -> bytes:
    return zlib.decompressobj().decompress(base64.b64decode(text), MAX_FILE_BYTES)


def _convert(parsed_json: Any, record_type: type[_Record]) -> _Record:
    """Build a record from parsed JSON. Raises ValueError if a field is missing or has the wrong type."""
    import msgspec  # Start-up time counts on a device, and a file without a manifest never needs it.

    try:
        return msgspec.convert(parsed_json, record_type)
    except msgspec.ValidationError as error:
        raise ValueError(error) from None


def decode_metadata(parsed_json: Any) -> Metadata:
    """Build a `Metadata` from its parsed JSON. Raises ValueError if that is damaged."""
    try:
        return _convert(parsed_json, Metadata)
    except DAMAGE_ERRORS:
        raise ValueError("its class names are damaged") from None


def read_manifest(graph: Graph) -> Manifest | None:
    """Return the graph's manifest, or None if it has none. It may name tensors that an export has dropped since.

    Raises ModelError with a clause, which the caller puts into a sentence that names the file.
    """
    if not graph.name.startswith(MANIFEST_PREFIX):
        return None
    try:
        manifest = _decode(graph.name.removeprefix(MANIFEST_PREFIX))
        return _match_to_graph(manifest, graph)
    except ModelError:
        raise
    except DAMAGE_ERRORS:
        raise ModelError("its manifest is damaged") from None


def _require(condition: object) -> None:
    if not condition:
        raise ValueError  # `read_manifest` supplies the message.


def _decode(text: str) -> Manifest:
    """Parse a manifest, and check its keys and the types of its values."""
    stored = json.loads(text)  # msgspec's parser refuses Infinity.
    version = _convert(stored["version"], int)
    if version > VERSION:
        raise ModelError(f"its manifest has the newer version {version}, and this is {VERSION}. Upgrade mslite-train")
    _check_keys(stored)
    renamed = _with_field_names(stored)
    if stored.get("source") and stored["source"]["version"] > source_interface.VERSION:
        raise ModelError("its record of the source's interface has a newer version. Upgrade mslite-train")
    renamed["classifiers"] = {name: _with_field_names(entry) for name, entry in stored.get("classifiers", {}).items()}
    return _convert(renamed, Manifest)


def _check_keys(stored: Mapping[str, Any]) -> None:
    """Make the checks that msgspec does not: it fills in any field that has a default, and skips unknown keys."""

    def keys_of(record_type: type[Any]) -> set[str]:
        return {item.name for item in fields(record_type)}

    _require(_REQUIRED_KEYS.issubset(stored))
    _require(keys_of(Constant).issuperset(key for entry in stored["constants"].values() for key in entry))
    _require(keys_of(Term).issuperset(key for entry in stored.get("terms", ()) for key in entry))
    _require(all(keys_of(Constraint).issubset(entry) for entry in stored.get("constraints", {}).values()))


def _match_to_graph(manifest: Manifest, graph: Graph) -> Manifest:
    """Check the manifest against the graph's tensors, drop entries of absent ones, and make all axes non-negative."""
    shapes = {tensor.name: tensor.shape for tensor in graph.tensors}
    ranks = {name: len(shape) for name, shape in shapes.items()}
    constants = {name: constant for name, constant in manifest.constants.items() if name in shapes}
    for name, constant in constants.items():
        _check_constant(constant, shapes[name])
    terms = manifest.terms if manifest.loss in shapes else ()
    for term in terms:
        _check_term(term, ranks)
    for name, axis_names in manifest.dynamic_axes.items():
        _require(len(axis_names) == ranks[name])
    _check_scales(manifest.scales, graph.tensors)

    # `ranks.get` leaves out scalars too, since they have no axes.
    batch_axes = {
        name: _normalize_axis(axis, ranks[name]) for name, axis in manifest.batch_axes.items() if ranks.get(name)
    }
    classifiers = {name: entry for name, entry in manifest.classifiers.items() if ranks.get(name)}
    for name, classifier in classifiers.items():
        if classifier.axis is not None:
            classifiers[name] = replace(classifier, axis=_normalize_axis(classifier.axis, ranks[name]))
    constraints = {
        name: _match_constraint(constraint, constants[name], ranks[name])
        for name, constraint in manifest.constraints.items()
        if name in constants
    }
    return replace(
        manifest,
        constants=constants,
        terms=terms,
        batch_axes=batch_axes,
        classifiers=classifiers,
        constraints=constraints,
        composites=manifest.composites and matched_to_tensors(manifest.composites, shapes),
    )


def _normalize_axis(axis: int, rank: int) -> int:
    _require(-rank <= axis < rank)
    return axis % rank


def _check_constant(constant: Constant, shape: Shape) -> None:
    if constant.filter_rank:  # A 1-D filter is stored as a 2-D one. Two more axes hold the channels.
        _require(len(shape) == max(constant.filter_rank, 2) + 2)
    if constant.layout:
        (first_size, *other_sizes), order = constant.layout
        _require(first_size == -1 and min(other_sizes) > 0 and math.prod(shape) % math.prod(other_sizes) == 0)
        _require(sorted(order) == list(range(len(other_sizes) + 1)))
    _require(len(constant.penalty) in (0, 2))
    if constant.biased:
        _require(len(constant.biased) == 2 and constant.biased[1] >= 1)


def _check_term(term: Term, ranks: Mapping[str, int]) -> None:
    optional_tensors = [name for name in (term.losses, term.counts, term.weights, term.activity) if name]
    _require(term.outputs)
    _require(all(name in ranks for name in (*term.outputs, *term.labels, term.value, *optional_tensors)))
    if term.losses is not None:
        _require(0 <= term.batch_axis < max(ranks[term.losses], 1))


def _check_scales(scales: Mapping[str, str], tensors: Iterable[Tensor]) -> None:
    """Check that each int8 weight and its scales are plain constants, and that the scales broadcast to the weight."""
    if not scales:
        return
    shapes = {tensor.name: tensor.shape for tensor in tensors if tensor.is_constant and not tensor.is_packed}
    for weight_name, scales_name in scales.items():
        for weight_size, scales_size in zip(shapes[weight_name], shapes[scales_name], strict=True):
            _require(scales_size in (1, weight_size))


def _match_constraint(constraint: Constraint, constant: Constant, stored_rank: int) -> Constraint:
    _require(math.isfinite(constraint.low + constraint.high + constraint.rate))
    if constraint.axes is None:
        return constraint
    rank = len(constant.layout[1]) if constant.layout else stored_rank  # The axes are those that users see.
    return replace(constraint, axes=tuple(sorted({_normalize_axis(axis, rank) for axis in constraint.axes})))
