"""Keeps the source's interface in an export that the compiler writes anew, or refuses if it cannot.

That is the way of a model whose source's file cannot take its weights, or whose options ask for another file.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np

from mslite_train.arguments import format_items
from mslite_train.compiler.backends import onnx
from mslite_train.compiler.backends.program import Program, Tensor
from mslite_train.compiler.backends.tflite.file import editable_file
from mslite_train.compiler.backends.tflite.source_parts import copy_source_parts, write_labels
from mslite_train.compiler.frontends.formats import open_source
from mslite_train.compiler.frontends.quantized_ranges import without_output_clamps
from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.ir import Graph, QuantParams, Shape, Value, copy_values, require
from mslite_train.compiler.ir.sizes import examples_of
from mslite_train.compiler.ir.static import as_dynamic_as_possible, with_static_sizes
from mslite_train.compiler.passes import batch
from mslite_train.errors import ModelError, Option
from mslite_train.export.in_place import WEIGHT_ROLES, reporting_template_damage, trained_weights, tuned_source
from mslite_train.export.networks import sizes_at_batch_size
from mslite_train.export.options import Options, target_of
from mslite_train.formats.msfile.manifest import Manifest, Metadata, decompress_field
from mslite_train.formats.pieces import Piece, joined
from mslite_train.formats.source_interface import SourceInterface
from mslite_train.formats.tflite_file import EditableFile, read_editable
from mslite_train.runtime.shape_probe import probe_output_shapes

_logger = logging.getLogger("mslite_train.export")


class CompiledExport:
    """One such export. Call `prepare` before the compiler runs, and `write` and `finish` after it.

    `why` is a clause that says why the source's own file is not used. It is empty if the user asked for another file.
    """

    def __init__(self, network: Network, source: SourceInterface, options: Options, why: str) -> None:
        self._network = network
        self._source = source
        self._options = options
        self._why = why
        self._warning_texts: list[str] = []

    def _tuned_source(self) -> list[Piece] | EditableFile:
        require(self._source.template, self._source.why_no_template)
        return tuned_source(self._source, trained_weights(self._network.graph, self._source))

    def prepare(self) -> tuple[Network, Options]:
        """Return the network with all of the source's outputs, and the options with its batch size if it has one."""
        network, source, options = self._network, self._source, self._options
        source_batch_size = _static_batch_size(network, source)
        is_static = all(-1 not in port.shape for port in source.inputs)
        has_same_ports = options.outputs is None and not options.streaming
        if has_same_ports and not options.batch_size and (is_static or source.format == "onnx"):
            options = replace(options, batch_size=source_batch_size)
        missing = [port.name for port in source.outputs if port.name not in network.graph.outputs]
        if options.outputs is not None or not missing:
            return network, options
        with _refusing_to_lose(f"{format_items(missing, 3)}, which did not train"):
            file = self._tuned_source()
            with reporting_template_damage():
                data = file.to_bytes() if isinstance(file, EditableFile) else joined(file)
            tuned = open_source(data, probe=probe_output_shapes, augment=False)
            return _with_all_outputs(network, source, tuned, options.batch_size), options

    def write(self, program: Program, manifest: Manifest) -> Iterable[Piece] | EditableFile:
        """Return the compiled file, which is editable if it is to get parts of a TFLite source."""
        manifest = replace(manifest.for_inference(), source=self._source)
        if self._options.outputs is None:
            program = _with_unread_inputs(program, self._source)
        if self._source.format == "tflite" and self._options.outputs is None:
            return editable_file(program, manifest)
        return target_of(self._options).write(program, manifest, self._options.name)[0]

    def finish(
        self, file: Iterable[Piece] | EditableFile, program: Program, metadata: Metadata
    ) -> tuple[Iterable[Piece], list[str]]:
        """Return that file with the source's metadata, and the texts that the user should be warned of."""
        source = self._source
        if not isinstance(file, EditableFile):
            if self._options.outputs is not None:
                return file, []
            self._report_new_operators(onnx.operator_versions(program, source))
            return file, self._warning_texts
        self._report_new_operators(file.operator_versions())
        with _refusing_to_lose("signatures and metadata"):
            source_file = self._tflite_source()
        with reporting_template_damage():
            copy_source_parts(file, source_file)
            write_labels(file, source, metadata)
            return file.pieces(), self._warning_texts

    def _tflite_source(self) -> EditableFile:
        """Return the file that has the source's parts. It needs the trained weights only for other signatures."""
        require(self._source.template, self._source.why_no_template)
        with reporting_template_damage():
            template = read_editable(decompress_field(self._source.template))
            if not any(signature["subgraph"] for signature in template.model["signatures"]):
                return template
        tuned = self._tuned_source()
        assert isinstance(tuned, EditableFile)
        return tuned

    def _report_new_operators(self, versions: dict[str, int]) -> None:
        """Warn of them if they would surprise: firmware for TFLite Micro has only those of the source."""
        known = self._source.operators
        needs = [name for name in sorted(versions) if name not in known]
        newer = {name: version for name, version in sorted(versions.items()) if version > known.get(name, version)}
        is_surprise = bool(self._why)
        if self._source.format == "onnx":  # A runtime has all operators of an opset, but may lack a newer one.
            opset = max(versions.values(), default=0)
            is_surprise = opset > max(known.values(), default=opset)
            if is_surprise:
                needs.append(f"opset {opset}")
        else:
            needs += [f"version {version} of {name}" for name, version in newer.items()]
        if not needs or not known:
            return
        text = f"The export needs {', '.join(needs)}, which its source did not"
        if self._why:
            text += f". It is compiled anew, because {self._why}"
        if is_surprise:
            self._warning_texts.append(f"{text}.")
        else:
            _logger.info("%s.", text)


@contextlib.contextmanager
def _refusing_to_lose(parts: str) -> Iterator[None]:
    """Turn the reason why the export cannot have those parts of its source into a refusal that names them."""
    try:
        yield
    except ModelError as error:
        raise ModelError(
            f"it would lack its source's {parts}, because {str(error).rstrip('.')}. "
            f"To export without that, pass {Option.NOT_IN_PLACE}"
        ) from None


def _with_unread_inputs(program: Program, source: SourceInterface) -> Program:
    """Add the source's inputs that no node reads, at their positions, since an app feeds them all the same."""
    inputs = list(program.inputs)
    names = {x.name for x in inputs}
    for position, port in enumerate(source.inputs):
        if port.name not in names:
            require(port.dtype, f"its input {port.name!r} is no tensor")
            shape = tuple(map(abs, port.shape))  # A dynamic dimension starts as 1.
            labels = tuple(f"{port.name}_{axis}" if size == -1 else None for axis, size in enumerate(port.shape))
            params = QuantParams((port.scale,), port.zero_point) if port.scale else None
            inputs.insert(position, Tensor(shape, np.dtype(port.dtype), port.name, quant_params=params, labels=labels))
    return replace(program, inputs=inputs)


def _static_batch_size(network: Network, source: SourceInterface) -> int | None:
    """Return the batch size that the source declares, if it has one and the network can have it."""
    batch_axes = network.graph.batch_axes
    sizes = {port.shape[batch_axes[port.name]] for port in source.inputs if port.name in batch_axes}
    size = sizes.pop() if len(sizes) == 1 else -1
    return size if size > 0 and sizes_at_batch_size(network, size) is not None else None


def _with_all_outputs(network: Network, source: SourceInterface, tuned: Source, batch_size: int | None) -> Network:
    """Return the network with the outputs that did not train, which `tuned` computes, and all in the source's order."""
    source_batch_size = _static_batch_size(network, source)
    sizes = dict(network.graph.dimensions.examples)
    fixed: dict[str, int] = {}
    if network.batch in sizes and (size := source_batch_size or batch_size):
        fixed[str(network.batch)] = size

    def join(static: Collection[str]) -> Graph:
        graph = with_static_sizes(network.graph, {name: sizes[name] for name in static} | fixed)
        return _joined(graph, source, tuned)

    dynamic = [name for name in sizes if name not in fixed]
    graph, why_static = as_dynamic_as_possible(join, dynamic, network.batch)
    if fixed and batch_size and batch_size != batch.batch_size_of(graph):
        graph = batch.with_batch_size(graph, batch_size)
    return replace(network, graph=graph, why_static={**network.why_static, **why_static})


def _joined(graph: Graph, source: SourceInterface, tuned: Source) -> Graph:
    inputs = {x.name: x for x in graph.inputs}
    named_sizes = {
        dimension: size
        for name, x in inputs.items()
        for dimension, size in zip(tuned.dynamic_axes.get(name, ()), x.shape, strict=False)
    }

    def shape_of(name: str) -> Shape:
        declared = tuned.shapes[name]
        if name in inputs:
            axis = graph.batch_axes.get(name)
            has_own_batch = axis is None or declared[axis] in (-1, examples_of(inputs[name].shape)[axis])
            require(has_own_batch, "they cannot be computed for another batch size than the source's")
            return inputs[name].shape
        dimensions = tuned.dynamic_axes.get(name, (None,) * len(declared))
        require(named_sizes.keys() >= set(dimensions) - {None}, f"training has not given the input {name!r} a size")
        return tuple(named_sizes[key] if key else size for key, size in zip(dimensions, declared, strict=True))

    whole = without_output_clamps(tuned.build({name: shape_of(name) for name in tuned.shapes}))
    # With one value for each weight, the layers that both graphs have are merged later.
    weights = graph.constants(*WEIGHT_ROLES)
    given: dict[Value, Value] = {x: inputs[x.name] for x in whole.inputs if x.name in inputs}
    given |= {x: weights[name] for name, x in whole.constants(*WEIGHT_ROLES).items() if _is_same(x, weights.get(name))}
    untrained = [port.name for port in source.outputs if port.name not in graph.outputs]
    outputs = dict(zip(untrained, copy_values([whole.outputs[name] for name in untrained], given), strict=True))
    outputs |= graph.outputs
    inputs = {x.name: x for x in whole.inputs} | inputs
    joined = replace(
        graph,
        inputs=tuple(inputs.values()),
        outputs={port.name: outputs[port.name] for port in source.outputs} | outputs,
        batch_independent=None,
    )
    input_axes = {name: axis for name, axis in graph.batch_axes.items() if name in inputs}
    first_input = next((x.name for x in joined.inputs if x.rank), "")
    return batch.with_batch_axes(joined, input_axes.get(first_input, 0), input_axes) if input_axes else joined


def _is_same(x: Value, trained: Value | None) -> bool:
    """Whether `x` is the weight `trained`, as closely as the source's types store it."""
    if trained is None or trained.shape != x.shape:
        return False
    data = np.asarray(trained.data)
    return bool(np.abs(data - x.data).max(initial=0) <= np.abs(data).max(initial=0) / 127)
