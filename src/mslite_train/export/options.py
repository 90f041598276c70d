"""The checked options of an export, and the compiler's backend for each format."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from mslite_train.arguments import check_flag, check_integer, check_names, check_numbers, format_items
from mslite_train.compiler.backends import c, tflite
from mslite_train.compiler.backends.ms import export as ms
from mslite_train.compiler.backends.ms import ports as ms_ports
from mslite_train.compiler.backends.ports import Converter, PortType
from mslite_train.compiler.backends.program import Program
from mslite_train.compiler.backends.runtime_sizes import Dialect
from mslite_train.compiler.ir import Array, Graph, Value
from mslite_train.compiler.passes.fused_lstm import with_fused_lstms
from mslite_train.compiler.passes.loops import with_recurrent_loops
from mslite_train.errors import InputError, Option
from mslite_train.formats.msfile.manifest import Classifier, Manifest
from mslite_train.formats.pieces import Piece
from mslite_train.formats.source_interface import SourceInterface
from mslite_train.system.files import MODEL_FORMATS

KERAS_FORMATS = ("keras", "h5")
_IO_TYPES = ("float32", "int8", "uint8")
_ACTIVATION_BITS: Mapping[object, int] = {"full": 8, "int16": 16}  # By the option `quantize`.


@dataclass(frozen=True)
class Options:
    """The arguments of `TrainModel.export`. `name` is the file's name, without its folder and its suffix."""

    format: str = "ms"
    name: str = "net"
    quantize: bool | Literal["full", "int16"] = False
    calibration: object = None
    batch_size: int | None = None
    outputs: Sequence[str] | None = None
    optimize: bool = True
    streaming: bool = False
    in_place: bool = True
    keep_float: Sequence[str] | None = None
    io: str | None = None
    channels_last: bool = False
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    ports: Mapping[str, PortType] = field(default_factory=dict)  # The types that inputs and outputs are to have.
    classifiers: Mapping[str, Classifier] = field(default_factory=dict)  # The outputs that are known to score classes.
    threshold: float | None = None  # Set if the output is an anomaly score.
    # Whether a dense layer's weights get one quantization scale, as the source had, and not one for each channel.
    plain_scales: bool = False
    source: SourceInterface | None = None  # The interface to keep, if the model goes back to its source's format.
    # A trial only shows that the export can be made. It takes no time to measure or to lower the error of quantizing.
    is_trial: bool = False
    # For an input's name, what turns the model's samples into the export's, in this order. `with_ports` adds these.
    conversions: tuple[tuple[str, Callable[[Array], Array]], ...] = ()
    # This gets the program and the final options, unless the weights go into the source's own file.
    on_compiled: Callable[[Program, Options], None] | None = None

    @classmethod
    def from_arguments(cls, format: str, name: str, **arguments: Any) -> Options:
        """Return the options for arguments as users give them, with one name or number in place of a list."""
        for key in ("outputs", "keep_float"):
            if arguments.get(key) is not None:
                arguments[key] = check_names(key, arguments[key])
        for key in ("mean", "std"):
            arguments[key] = check_numbers(key, arguments.get(key))
        return cls(format, name, **arguments)

    def __post_init__(self) -> None:
        if not isinstance(self.format, str) or self.format not in MODEL_FORMATS:
            raise InputError(f"format must be one of {format_items(MODEL_FORMATS)}, got {self.format!r}.")
        if not isinstance(self.quantize, Hashable) or self.quantize not in (None, False, True, *_ACTIVATION_BITS):
            raise InputError(
                "quantize must be True for int8 weights, 'full' for int8 activations too, or 'int16' for int16 ones. "
                f"Got {self.quantize!r}."
            )
        if self.quantize == "int16" and self.format == "ms":
            raise InputError(
                f"MindSpore Lite has no int16 kernels. Pass {Option.QUANTIZE_FULL}, or choose another format."
            )
        if self.keep_float is not None and not self.activation_bits:
            raise InputError(f"keep_float is for quantized activations. Pass {Option.QUANTIZE_FULL} too.")
        if self.calibration is not None and not self.quantize:
            raise InputError(f"calibration is for quantizing. Pass {Option.QUANTIZE_FULL} too.")
        if self.batch_size is not None:
            object.__setattr__(self, "batch_size", check_integer("batch_size", self.batch_size, 1))
        if self.format == "c" and self.batch_size not in (None, 1):
            raise InputError(f"C runs one sample at a time, so leave out {Option.BATCH_SIZE}{self.batch_size}.")
        if self.outputs is not None and (not self.outputs or len(set(self.outputs)) < len(self.outputs)):
            raise InputError(f"outputs needs at least one name, and each once. Got {self.outputs}.")
        check_flag("optimize", self.optimize)
        check_flag("in_place", self.in_place)
        check_flag("streaming", self.streaming)
        if self.streaming and (self.format in KERAS_FORMATS or not self.optimize):
            raise InputError(
                f"Only .ms, .onnx, .tflite and .c exports stream, and not with {Option.NO_OPTIMIZE}. "
                "The others hold the model as it trains."
            )
        self._check_port_options()
        if self.format in KERAS_FORMATS and (self.quantize or self.batch_size or self.outputs):
            raise InputError(
                "A Keras file is the whole float model, so it cannot be quantized, be cut off "
                "at other outputs or get another batch size."
            )
        if not self.optimize and not self.suit_native_export:
            raise InputError(
                f"{Option.NO_OPTIMIZE} gives the runtime's own .ms export, without another batch size or calibration."
            )

    def _check_port_options(self) -> None:
        if not isinstance(self.io, str | None) or self.io not in (None, *_IO_TYPES):
            raise InputError(f"io must be one of {format_items(_IO_TYPES)}, got {self.io!r}.")
        check_flag("channels_last", self.channels_last)
        if min(self.std, default=1) <= 0:
            raise InputError(f"{Option.STD} must be above 0, got {list(self.std)}.")
        if self._changes_ports and (self.format in KERAS_FORMATS or not self.optimize):
            raise InputError(
                "Only .ms, .onnx, .tflite and .c exports can have other inputs than the model, and not with "
                f"{Option.NO_OPTIMIZE}. Leave out the options for their type, layout and scaling."
            )

    @property
    def _changes_ports(self) -> bool:
        return bool(self.io or self.channels_last or self.mean or self.std)

    @property
    def activation_bits(self) -> int:
        """The bits of the quantized activations, or 0 if they stay floats."""
        return _ACTIVATION_BITS.get(self.quantize, 0)

    @property
    def keep_state_inside(self) -> bool:
        """Whether the export has its TFLite source's variables and fused LSTMs, which need static shapes."""
        return self.format == "tflite" and bool(self.source) and self.batch_size is not None and not self.streaming

    @property
    def suit_native_export(self) -> bool:
        """Whether the library's own exporter can follow these options."""
        needs_compiler = self.streaming or self.activation_bits or self.calibration is not None
        return self.format == "ms" and self.batch_size is None and not needs_compiler and not self._changes_ports


@dataclass(frozen=True)
class Target:
    """The backend for one format.

    `emit` translates a graph to the format's nodes. `write` makes each file's pieces of those, given also the manifest
    and the file's name. `dialect` says how the format computes with sizes, and is None if it has only static shapes.
    `keeps(y, quantize)` says whether the composite `y` stays whole, given the option `quantize`.
    `with_recurrent_layers` is the pass that makes loops or the format's own layers of those. Without it they are
    composites like any other. `convert_port` gives the nodes for an input or an output of another type.
    """

    emit: Callable[[Graph], Program]
    write: Callable[[Program, Manifest, str], Sequence[Iterable[Piece]]]
    convert_port: Converter
    dialect: Dialect | None = None
    keeps: Callable[[Value, object], bool] = lambda y, quantize: False
    with_recurrent_layers: Callable[[Graph], Graph] | None = None


def target_of(options: Options) -> Target:
    if options.format == "onnx":  # It needs a package that may not be installed.
        from mslite_train.compiler.backends import onnx

        return Target(onnx.emit, onnx.write, onnx.convert_port, onnx.DIALECT, onnx.keeps, onnx.with_recurrent_layers)
    ms_loops = ms.with_padded_loops if options.quantize == "full" else None
    tflite_layers = with_fused_lstms if options.keep_state_inside else with_recurrent_loops
    return {
        "ms": Target(ms.emit, ms.write, ms_ports.convert_port, ms.DIALECT, ms.keeps, ms_loops),
        "tflite": Target(tflite.emit, tflite.write, tflite.convert_port, tflite.DIALECT, tflite.keeps, tflite_layers),
        "c": Target(c.emit, c.write, c.convert_port, keeps=c.keeps, with_recurrent_layers=with_recurrent_loops),
    }[options.format]
