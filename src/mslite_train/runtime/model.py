"""Runs a .ms inference model. The public `mt.Model` builds on this class, and opens any other source too."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mslite_train import capi
from mslite_train.arguments import as_array, check_integer
from mslite_train.capi.callbacks import Callback
from mslite_train.capi.handle import ModelLock
from mslite_train.capi.runtime import runtime
from mslite_train.capi.settings import MAX_THREADS
from mslite_train.compiler.frontends.ms.inferred_manifest import manifest_of
from mslite_train.compiler.frontends.ms.resizing import with_sizes_folded
from mslite_train.compiler.workarounds import with_workarounds
from mslite_train.errors import InputError, InputTypeError, ModelError, NativeError
from mslite_train.formats.msfile import Graph, load, write
from mslite_train.formats.msfile.enums import Format, Quantization
from mslite_train.formats.msfile.faults import WRONG_WITH_SEVERAL_THREADS
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.old_composites import composites_of
from mslite_train.formats.msfile.structure import Shape
from mslite_train.runtime.arrays import Array, InputSpec, match_to_inputs, to_input_shape
from mslite_train.runtime.composites import list_composites
from mslite_train.runtime.direct import DirectRunner
from mslite_train.runtime.frozen_base import borrowable_copy, without_borrowed_data
from mslite_train.runtime.hazards import check_official_library_can_predict
from mslite_train.runtime.interface import Interface, describe
from mslite_train.runtime.open_model import OpenModel
from mslite_train.runtime.prediction import Prediction, predict_in_batches
from mslite_train.runtime.shape_probe import probe_output_shapes
from mslite_train.system.calls import PublicCall
from mslite_train.system.cores import default_threads
from mslite_train.system.files import Bytes, PathLike

# The kernels of these operators need a workspace, which only a training session provides.
_TRAINING_ONLY_OPS = re.compile("Grad|Backprop|SoftmaxCrossEntropy")
# The library's scheduler fixes layouts, and runs branches and lists, which the tuned plan does not.
_SCHEDULER_ONLY_OPS = re.compile("Switch.*|Call|PartialFusion|TensorList.*|TensorArray.*|Custom.*|QuantDTypeCast")
# Memory grows with the batch, and any batch size serves any number of samples. So a dynamic one grows only to this.
_MAX_AUTOMATIC_BATCH_SIZE = 32
_MIN_BORROWED_SIZE = 2**21  # A smaller weight is worth the copy that a plan packs of it.


class InferenceModel(OpenModel):
    """An inference model, from the path or the bytes of a .ms file. `threads` is as in `mt.Model`."""

    def __init__(self, source: PathLike | Bytes, *, threads: int | None = None) -> None:
        with PublicCall([source]):
            self._open(*load(source), threads)

    def _open(self, file: Graph, data: bytes, threads: int | None) -> None:
        """`data` has the bytes of `file`."""
        self._file_graph = file
        if training_nodes := [node for node in self._file_graph.nodes if _TRAINING_ONLY_OPS.search(node.op)]:
            raise ModelError(f"The model has {training_nodes[0]}, which runs only in training.")
        self._manifest = manifest_of(self._file_graph)  # This stays, since a resized graph has lost the class names.
        self._lock = ModelLock()
        self._threads = None if threads is None else check_integer("threads", threads, 1, MAX_THREADS)
        graph = with_workarounds(with_sizes_folded(self._file_graph))
        native = self._build(graph, self._manifest, data if graph is self._file_graph else write(graph))
        self._set_native(native, graph, self._manifest)
        self._accepted_inputs = self._inputs_with_dynamic_dimensions()

    def _build(self, graph: Graph, manifest: Manifest, data: bytes) -> capi.Model:
        """Build a native model from `data`, the bytes of `graph`."""
        return capi.Model(data, context=_context_for(graph, manifest, self._threads), lock=self._lock)

    def _set_native(self, native: capi.Model, graph: Graph, manifest: Manifest) -> None:
        inputs, outputs = describe(native.inputs), describe(native.outputs)
        self._interface = Interface(graph, manifest, inputs, outputs, range(len(inputs)))
        self._native = native
        has_static_outputs = not any(-1 in info.shape for info in outputs)
        can_run_directly = native.tunes_inference and has_static_outputs
        self._direct = DirectRunner(native, self._interface.input_specs) if can_run_directly else None

    def _inputs_with_dynamic_dimensions(self) -> list[InputSpec]:
        """Return the inputs with the size -1 for each dimension that the export left dynamic, but for the batch."""
        slots = []
        for slot in self._interface.input_specs:
            names = self._manifest.dynamic_axes.get(slot.info.name, ())
            dynamic_axes = {axis for axis, name in enumerate(names) if name and axis != slot.batch_axis}
            shape = tuple(-1 if axis in dynamic_axes else size for axis, size in enumerate(slot.info.shape))
            slots.append(replace(slot, info=replace(slot.info, shape=shape)))
        return slots

    def predict(
        self, *inputs: object, before: Callback | None = None, after: Callback | None = None
    ) -> Array | tuple[Array, ...]:
        """Return the output for any number of samples, or a tuple if there are several outputs.

        It takes an array for each of `inputs`, or a dict of them by name. If a dynamic dimension has another size than
        in the last call, the model is first rebuilt, as by `resize`. `before` and `after` are called with a NodeCall
        around each node.
        """
        with self._lock:
            self._check_open()
            direct = self._direct if before is None and after is None else None
            if direct:
                outputs = direct.try_run(inputs)
                if outputs is not None:
                    return outputs[0] if len(outputs) == 1 else tuple(outputs)
            with PublicCall():
                return self._start_prediction(inputs, before, after).result()

    @contextlib.contextmanager
    def _prediction(self, inputs: Sequence[object]) -> Iterator[Prediction]:
        with self._lock, PublicCall():
            self._check_open()
            yield self._start_prediction(inputs, None, None)

    def _start_prediction(
        self, inputs: Sequence[object], before: Callback | None, after: Callback | None
    ) -> Prediction:
        values = match_to_inputs(inputs, self._accepted_inputs, "predict")
        if any(-1 in slot.info.shape for slot in self._accepted_inputs):
            values = self._resize_for(values)
        if self._direct and before is None and after is None:
            return predict_in_batches(self._interface, values, self._direct.run, try_run=self._direct.try_run)
        return predict_in_batches(self._interface, values, partial(_run_batch, self._native, before, after))

    def _resize_for(self, values: Sequence[object]) -> list[Array]:
        """Give the dynamic dimensions the sizes that `values` have, and return those as arrays."""
        slots = self._accepted_inputs
        arrays = [
            to_input_shape(as_array(value, slot), slot, any_batch_size=True)
            for value, slot in zip(values, slots, strict=True)
        ]
        shapes = []
        for array, slot, current in zip(arrays, slots, self.inputs, strict=True):
            accepted = slot.info.shape
            sizes = [max(got, 1) if size == -1 else size for got, size in zip(array.shape, accepted, strict=True)]
            has_dynamic_batch = accepted[:1] == (-1,) and slot.info.name not in self._manifest.dynamic_axes
            if has_dynamic_batch:
                sizes[0] = max(min(sizes[0], _MAX_AUTOMATIC_BATCH_SIZE), current.shape[0])
            shapes.append(tuple(sizes))
        self._rebuild(shapes)
        return arrays

    def resize(self, *shapes: int | Sequence[int]) -> None:
        """Give each input a new shape, or pass one number for a new batch size. A failure changes nothing.

        `predict` takes any number of samples either way, but one sample is fastest at a batch size of one.
        """
        with self._lock, PublicCall():
            self._check_open()
            self._rebuild(self._parse_shapes(shapes))
            self._accepted_inputs = self._inputs_with_dynamic_dimensions()

    def _parse_shapes(self, arguments: Sequence[object]) -> list[Shape]:
        """Return a shape for each input from what `resize` got: a batch size, the shapes, or one list of them."""
        arguments = [item.tolist() if isinstance(item, np.ndarray) else item for item in arguments]
        if len(arguments) == 1:
            (argument,) = arguments
            if not isinstance(argument, Sequence):
                batch_size = check_integer("The batch size", argument, 1)
                return [_shape_at_batch_size(slot, batch_size) for slot in self._interface.input_specs]
            if all(isinstance(item, tuple | list) for item in argument):
                arguments = argument
        if len(arguments) != len(self.inputs):
            raise InputError(
                f"resize takes a batch size, or a shape for each of {len(self.inputs)} input(s). Got {arguments}."
            )
        shapes = []
        for shape, info in zip(arguments, self.inputs, strict=True):
            if not isinstance(shape, Sequence) or len(shape) != len(info.shape):
                raise InputTypeError(f"Input {info.name!r} needs a shape of {len(info.shape)} sizes, got {shape!r}.")
            shapes.append(tuple(check_integer("A size", size, 1) for size in shape))
        return shapes

    def _rebuild(self, shapes: list[Shape]) -> None:
        """Replace the native model with one for those input shapes, once that has passed a run.

        MSModelResize cannot change a batch size that is written into the graph, and a native model that has failed at
        a shape is not safe to use again.
        """
        if shapes == [info.shape for info in self.inputs]:
            return
        try:
            graph = self._resized_file(self._file_graph, shapes)
            manifest = manifest_of(graph)
            native = self._build(graph, manifest, write(graph))
            if not any(-1 in shape for shape in shapes):
                native.predict([capi.Tensor("", np.zeros(tensor.shape, tensor.dtype)) for tensor in native.inputs])
        except MemoryError:
            raise
        except (ModelError, NativeError) as error:
            raise InputError(f"The model does not fit the input shapes {shapes}: {error}") from None
        self._native.close()
        self._set_native(native, graph, manifest)

    def _resized_file(self, file: Graph, shapes: list[Shape]) -> Graph:
        from mslite_train.compiler.pipeline import resize_inference_model

        return resize_inference_model(file, shapes, probe_output_shapes)


def _context_for(graph: Graph, manifest: Manifest, threads: int | None) -> capi.Context:
    if runtime().extensions.has_official_faults:
        check_official_library_can_predict(graph)
    context = capi.Context()
    if _can_use_tuned_plan(graph):
        context.tune_inference()
        list_composites(context, composites_of(graph, manifest))
    if context.tunes_inference or not any(node.op in WRONG_WITH_SEVERAL_THREADS for node in graph.nodes):
        context.threads = threads or default_threads(is_tuned=context.tunes_inference)
    return context


def _run_batch(
    native: capi.Model, before: Callback | None, after: Callback | None, batch: Sequence[Array]
) -> list[Array]:
    for tensor, array in zip(native.inputs, batch, strict=True):
        tensor.write(array)
    return [tensor.read() for tensor in native.predict(before=before, after=after)]


@contextlib.contextmanager
def batch_runner(graph: Graph) -> Iterator[Callable[[Sequence[Array]], list[Array]]]:
    """Yield a function from the inputs to the outputs of a static graph from the compiler, which checks nothing.

    Unlike an `InferenceModel`, it does not keep the file's bytes, and a tuned plan has a very large weight only once.
    """
    graph = with_workarounds(graph)
    context = _context_for(graph, manifest_of(graph), threads=None)
    large = [x for x in graph.tensors if x.is_constant and x.size >= _MIN_BORROWED_SIZE and not x.quantization]
    borrowed = {x.name: borrowable_copy(x.array()) for x in large if context.tunes_inference}
    for name, data in borrowed.items():
        context.lend(name, data)
    with capi.Model(write(without_borrowed_data(graph, borrowed)), context=context) as native:
        yield DirectRunner(native, specs=()).run if native.tunes_inference else partial(_run_batch, native, None, None)


def _shape_at_batch_size(slot: InputSpec, batch_size: int) -> Shape:
    return tuple(batch_size if axis == slot.batch_axis else size for axis, size in enumerate(slot.info.shape))


def _can_use_tuned_plan(graph: Graph) -> bool:
    inputs = [graph.tensors[index] for index in graph.inputs]
    computed = {index for node in graph.nodes for index in node.outputs}
    return (
        len(graph.subgraphs) <= 1
        and computed.issuperset(graph.outputs)
        and all(min(x.shape, default=1) > 0 and x.format == Format.NHWC for x in inputs)
        and all(node.quantization in (Quantization.NONE, Quantization.WEIGHTS) for node in graph.nodes)
        and not any(_SCHEDULER_ONLY_OPS.fullmatch(node.op) for node in graph.nodes)
    )
