"""Inference."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mslite_train import capi
from mslite_train.arguments import as_array, whole_number
from mslite_train.capi.callbacks import Callback
from mslite_train.capi.handle import ModelLock
from mslite_train.capi.runtime import runtime
from mslite_train.capi.settings import MAX_THREADS
from mslite_train.compiler.frontends.ms.names import manifest_of
from mslite_train.compiler.frontends.ms.resizing import with_sizes_folded
from mslite_train.compiler.workarounds import with_workarounds
from mslite_train.errors import InputError, InputTypeError, ModelError, NativeError
from mslite_train.formats.msfile import Graph, load, write
from mslite_train.formats.msfile.enums import Format, Quantization
from mslite_train.formats.msfile.faults import WRONG_ON_THREADS
from mslite_train.formats.msfile.roles import is_training_graph
from mslite_train.formats.msfile.structure import Shape
from mslite_train.runtime.arrays import Array, Slot, shaped, spread
from mslite_train.runtime.base import OpenModel
from mslite_train.runtime.direct import Direct
from mslite_train.runtime.hazards import check_official_library_can_predict
from mslite_train.runtime.interface import Interface, describe
from mslite_train.system.calls import PublicCall
from mslite_train.system.files import Bytes, PathLike

_TRAINING_ONLY = re.compile("Grad|Backprop|SoftmaxCrossEntropy")
# The library's scheduler mends layouts, and runs branches and lists, which the tuned plan does not.
_FOR_THE_SCHEDULER = re.compile("Switch.*|Call|PartialFusion|TensorList.*|TensorArray.*|Custom.*|QuantDTypeCast")


def _suits_the_tuned_plan(graph: Graph) -> bool:
    inputs = [graph.tensors[index] for index in graph.inputs]
    computed = {index for node in graph.nodes for index in node.outputs}
    return (
        len(graph.subgraphs) <= 1
        and computed.issuperset(graph.outputs)
        and all(min(x.shape, default=1) > 0 and x.format == Format.NHWC for x in inputs)
        and all(node.quantization in (Quantization.NONE, Quantization.WEIGHTS) for node in graph.nodes)
        and not any(_FOR_THE_SCHEDULER.fullmatch(node.op) for node in graph.nodes)
    )


class Model(OpenModel):
    """An inference model, from the path or the bytes of a .ms file."""

    def __init__(self, source: PathLike | Bytes, *, threads: int = 1) -> None:
        with PublicCall([source]):
            self._open(source, threads)

    def _open(self, source: PathLike | Bytes, threads: int) -> None:
        self._graph, data = load(source)
        if is_training_graph(self._graph):
            raise ModelError("This is a training model. Open it with mt.TrainModel, which can predict and export.")
        # Their kernels need a workspace, which only a train session provides.
        if unfit := [node for node in self._graph.nodes if _TRAINING_ONLY.search(node.op)]:
            raise ModelError(f"The model has {unfit[0]}, which runs only in training.")
        self._manifest = manifest_of(self._graph)  # A resized graph has lost the class names.
        self._lock, self._threads = ModelLock(), whole_number("threads", threads, 1, MAX_THREADS)
        safe = with_workarounds(with_sizes_folded(self._graph))
        if runtime().extensions.has_official_faults:
            check_official_library_can_predict(safe)
        self._adopt(safe, self._build(safe, data if safe is self._graph else write(safe)), first=True)
        self._declared = self._open_slots()

    def _open_slots(self) -> list[Slot]:
        """With -1 along the axes that an export has left open, but for the batch."""

        def opened(slot: Slot) -> Slot:
            labels = self._manifest.dynamic_axes.get(slot.info.name, ())
            axes = {axis for axis, label in enumerate(labels) if label and axis != slot.axis}
            shape = tuple(-1 if axis in axes else size for axis, size in enumerate(slot.info.shape))
            return replace(slot, info=replace(slot.info, shape=shape))

        return list(map(opened, self._interface.slots))

    def _build(self, graph: Graph, data: bytes) -> capi.Model:
        context = capi.Context(threads=self._threads)
        if _suits_the_tuned_plan(graph):
            context.tune_inference()
        if not context.tunes_inference and any(node.op in WRONG_ON_THREADS for node in graph.nodes):
            context.threads = 1
        return capi.Model(data, context=context, lock=self._lock)

    def _adopt(self, graph: Graph, native: capi.Model, *, first: bool = False) -> None:
        inputs, outputs = describe(native.inputs), describe(native.outputs)
        self._native, self._interface = (
            native,
            Interface(graph, self._manifest if first else manifest_of(graph), inputs, outputs, range(len(inputs))),
        )
        is_sized = not any(-1 in info.shape for info in outputs)
        self._direct = Direct(native) if native.tunes_inference and is_sized else None

    def predict(
        self, *inputs: object, before: Callback | None = None, after: Callback | None = None
    ) -> Array | tuple[Array, ...]:
        """The output for any number of rows, or a tuple if there are several outputs.

        `before` and `after` are called with a NodeCall around each node.
        """
        with self._lock:
            self._check_open()
            is_plain = before is None and after is None
            if is_plain and self._direct and (found := self._direct.predict(inputs)) is not None:
                return found
            with PublicCall():
                given = spread(inputs, self._declared, "predict")
                if any(-1 in slot.info.shape for slot in self._declared):
                    given = self._fill_open_sizes(given)
                run = self._direct.run if is_plain and self._direct else partial(self._run, before, after)
                return self._interface.predict(given, run)

    def _run(self, before: Callback | None, after: Callback | None, batch: list[Array]) -> list[Array]:
        for tensor, array in zip(self._native.inputs, batch, strict=True):
            tensor.write(array)
        return [tensor.read() for tensor in self._native.predict(before=before, after=after)]

    def _fill_open_sizes(self, given: Sequence[object]) -> list[Array]:
        slots = self._declared
        arrays = [shaped(as_array(value, slot), slot, any_rows=True) for value, slot in zip(given, slots, strict=True)]
        shapes = []
        for array, slot, current in zip(arrays, slots, self.inputs, strict=True):
            declared = slot.info.shape
            sizes = [max(got, 1) if size == -1 else size for got, size in zip(array.shape, declared, strict=True)]
            if declared[:1] == (-1,) and slot.info.name not in self._manifest.dynamic_axes:
                # Memory grows with the batch, and any batch size serves any number of rows.
                sizes[0] = max(min(sizes[0], 32), current.shape[0])
            shapes.append(tuple(sizes))
        self._resize(shapes)
        return arrays

    def resize(self, *shapes: int | Sequence[int]) -> None:
        """Give each input a new shape, or pass one number for a new batch size. A failure changes nothing.

        `predict` takes any number of rows either way, but one row is fastest at a batch size of one.
        """
        with self._lock, PublicCall():
            self._check_open()
            wanted = self._parse_shapes(shapes)
            self._resize(wanted)
            self._declared = self._open_slots()

    def _parse_shapes(self, given: Sequence[object]) -> list[Shape]:
        given = [item.tolist() if isinstance(item, np.ndarray) else item for item in given]
        if len(given) == 1 and not isinstance(given[0], Sequence):
            rows = whole_number("The batch size", given[0], 1)
            slots = self._interface.slots
            return [tuple(rows if axis == slot.axis else n for axis, n in enumerate(slot.info.shape)) for slot in slots]
        if (
            len(given) == 1
            and isinstance(given[0], Sequence)
            and all(isinstance(item, tuple | list) for item in given[0])
        ):
            given = given[0]
        if len(given) != len(self.inputs):
            raise InputError(
                f"resize takes a batch size, or a shape for each of {len(self.inputs)} input(s). Got {given}."
            )
        shapes = []
        for shape, info in zip(given, self.inputs, strict=True):
            if not isinstance(shape, Sequence) or len(shape) != len(info.shape):
                raise InputTypeError(f"Input {info.name!r} needs a shape of {len(info.shape)} sizes, got {shape!r}.")
            shapes.append(tuple(whole_number("A size", size, 1) for size in shape))
        return shapes

    def _resize(self, shapes: list[Shape]) -> None:
        # MSModelResize cannot change a batch size that is written into the graph, and a session that has failed at
        # a shape is not safe to use again. So the new shapes get a session of their own, which has to pass a run.
        from mslite_train.compiler.pipeline import resized

        if shapes == [info.shape for info in self.inputs]:
            return
        try:
            graph = resized(self._graph, shapes)
            native = self._build(graph, write(graph))
            if not any(-1 in shape for shape in shapes):
                native.predict([capi.Tensor("", np.zeros(tensor.shape, tensor.dtype)) for tensor in native.inputs])
        except MemoryError:
            raise
        except (ModelError, NativeError) as error:
            raise InputError(f"The model does not fit the input shapes {shapes}: {error}") from None
        self._native.close()
        self._adopt(graph, native)
