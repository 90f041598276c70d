"""The C loop for a spectrogram, which holds one frame at a time. `fft.h` has the transform.

The loop also does the work of the nodes around it. It reads the signal as it was before its padding. Each number goes
through the element-wise nodes that follow, such as a logarithm and the conversion to int8, straight to its position
after any transposes.

The C code counts signals by n, frames by t, a frame's samples by i, bins or bands by k, and a bin's parts by j.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import NamedTuple

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends.builder import Builder
from mslite_train.compiler.backends.c import fixed_point
from mslite_train.compiler.backends.c.formulas import FORMULAS, formula_of
from mslite_train.compiler.backends.c.text import block, linear_sum, loop, number
from mslite_train.compiler.backends.program import Tensor, constant_tensor
from mslite_train.compiler.ir import FLOAT, INT, Array, Graph, Value, ancestors, evaluate
from mslite_train.compiler.passes.layer_fusion import FusedLayer
from mslite_train.compiler.passes.patterns import as_affine, count_readers, skip_layout_changes
from mslite_train.compiler.passes.spectrogram_fusion import element_indices, moved_indices, strides_in

_LAYOUT_OPS = (ops.reshape, ops.transpose)
_ORDER_KEEPING_OPS = (*_LAYOUT_OPS, ops.add, ops.subtract, ops.maximum, ops.minimum, ops.relu, ops.clamp, ops.convert)


def helpers_for(code: str) -> list[str]:
    """Return the text of `fft.h`, if `code` calls it."""
    return [resources.files(__package__).joinpath("fft.h").read_text().rstrip()] if " = fft(" in code else []


def _loop_shape(y: Value) -> tuple[int, ...]:
    """Return the counts of n, t, k and j for the spectrogram `y`."""
    rank = y.inputs[0].rank
    return math.prod(y.shape[: rank - 1]), *y.shape[rank - 1 : rank + 1], 1 if y.attrs["power"] else 2


def _in_loop_order(array: Array, indices: Array, spectrogram: Value) -> Array:
    """Arrange an array along n, t, k and j. `indices` has each element's position in the spectrogram."""
    arranged = np.empty(indices.size, array.dtype)
    arranged[indices.ravel()] = np.broadcast_to(array, indices.shape).ravel()
    return arranged.reshape(_loop_shape(spectrogram))


class _Step(NamedTuple):
    """A node that the loop can compute for each number of the spectrogram."""

    node: Value
    indices: Array  # The position in the spectrogram of each of the node's elements.
    constants: Mapping[Value, Array] = {}  # Its other operands, which may vary with t or with k.
    floor: float | None = None  # If the node is `maximum(x, x.max() + floor)`, as for Keras's `top_db`.


def _match_floor(y: Value, x: Value) -> float | None:
    """Return `shift` if `y` is `maximum(x, x.max() + shift)`, in floats."""
    if y.op is not ops.maximum or x not in y.inputs or y.shape != x.shape:
        return None
    bound = y.inputs[1] if y.inputs[0] is x else y.inputs[0]
    top, scale, shift = as_affine(skip_layout_changes(bound))
    top = skip_layout_changes(top)
    is_maximum = top.op is ops.reduce_max and top.inputs[0] is x and top.size == 1 < x.size
    return shift if is_maximum and scale == 1 and not x.quant_params else None


def _keeps_order(step: _Step) -> bool:
    """Whether a larger number never gives a smaller result."""
    y, _, constants, floor = step
    if y.op in (ops.subtract, ops.divide) and y.inputs[0] in constants:
        return False
    if y.op in (ops.multiply, ops.divide):
        return all(data.min() > 0 for data in constants.values())
    return y.op in _ORDER_KEEPING_OPS and floor is None


def _next_step(y: Value, previous: _Step, spectrogram: Value) -> _Step | None:
    x, indices = previous.node, previous.indices
    if y.op in _LAYOUT_OPS:
        return _Step(y, moved_indices(y, indices))
    if (floor := _match_floor(y, x)) is not None:
        return _Step(y, indices, floor=floor)
    is_float_formula = y.op in FORMULAS and y.dtype.kind == "f" and not y.quant_params
    if not (is_float_formula or y.op is ops.convert) or x.quant_params or y.shape != x.shape:
        return None
    constants = {}
    for other in y.inputs:
        if other is x:
            continue
        if other.data is None or other.dtype != FLOAT or other.quant_params:
            return None
        data = _in_loop_order(np.asarray(other.data), indices, spectrogram)
        slices = (data[:1, :1, :1, :1], data[:1, :1, :, :1], data[:1, :, :1, :1])
        compact = next((part for part in slices if (part == data).all()), None)
        if compact is None:
            return None
        constants[other] = compact
    return _Step(y, indices, constants)


def _steps_along(spectrogram: Value, chain: Sequence[Value]) -> list[_Step]:
    """Return the spectrogram, and the nodes of `chain` up to the first that the loop cannot compute.

    A floor is known only after the last frame. It is applied to the stored results, so later steps must keep the order.
    """
    steps = [_Step(spectrogram, element_indices(spectrogram))]
    for y in chain:
        step = _next_step(y, steps[-1], spectrogram)
        if not step or (any(earlier.floor is not None for earlier in steps) and not _keeps_order(step)):
            break
        steps.append(step)
    return steps


def _result_strides(step: _Step, spectrogram: Value) -> list[int] | None:
    return strides_in(_in_loop_order(element_indices(step.node), step.indices, spectrogram))


def with_steps_fused(graph: Graph, layers: Mapping[Value, FusedLayer]) -> dict[Value, FusedLayer]:
    """Return the layers with each spectrogram also in place of the last node that its loop can compute."""
    fused = dict(layers)
    spectrograms = [y for y in layers if y.op is ops.spectrogram]
    if not spectrograms:
        return fused
    counts = count_readers(graph)
    only_readers = {x: y for y in graph.values() for x in y.inputs if counts[x] == 1}
    for y in graph.values():
        for x in y.inputs:
            if counts[x] == 2 and _match_floor(y, x) is not None:
                between = (z for z in ancestors(y.inputs, [x]) if z.depends_on_inputs and z is not x)
                if all(counts[z] == 1 for z in between):
                    only_readers[x] = y
    for spectrogram in spectrograms:
        chain = [spectrogram]
        while chain[-1] in only_readers:
            chain.append(only_readers[chain[-1]])
        steps = _steps_along(spectrogram, chain[1:])
        ends = [step.node for step in steps if step.node in layers and _result_strides(step, spectrogram)]
        fused[ends[-1]] = FusedLayer(spectrogram)
    return fused


class _Signals(NamedTuple):
    """Where the loop reads its samples: from `value`, whose rows have `before` more at their start once padded."""

    value: Value
    before: int = 0
    mode: str = ""  # That of `np.pad`, if there is any padding.


def _only_moves(y: Value) -> bool:
    if y.op is ops.concat:
        return all(x.depends_on_inputs for x in y.inputs)
    if y.op is ops.pad:
        return not y.attrs["fill"]
    return y.op in (ops.reshape, ops.crop) or (y.op is ops.take and not y.inputs[1].depends_on_inputs)


def _unpadded(x: Value) -> _Signals:
    """Return the signals that `x` is made of by mirroring their ends, adding zeros or cutting off their last samples.

    If it is made otherwise, that is `x` itself.
    """
    stops = {y for y in ancestors([x]) if y.depends_on_inputs and not _only_moves(y)}
    source, *others = stops.intersection(ancestors([x], stops))
    rows = x.size // x.shape[-1]
    if others or source.size % rows:
        return _Signals(x)
    numbered = element_indices(source).reshape(rows, -1) + 1.0
    padded = evaluate([x], {source: numbered.reshape(source.shape)})[0].reshape(rows, -1)
    before = int((padded[0] == 1).argmax())
    after = padded.shape[1] - numbered.shape[1] - before
    if max(before, after) < numbered.shape[1]:
        for mode in ("constant", "reflect"):
            expected = np.pad(numbered, ((0, 0), (before, max(after, 0))), mode)
            if np.array_equal(padded, expected[:, : padded.shape[1]]):
                return _Signals(source, before, mode if before or after > 0 else "")
    return _Signals(x)


class _Loop:
    """Builds the code for the spectrogram `y`. `inputs` collects the arrays that it reads."""

    def __init__(self, builder: Builder, y: Value) -> None:
        self._y = y
        self._signals = _unpadded(y.inputs[0])
        self._length = y.attrs["length"]
        self._is_packed = self._length % 2 == 0  # Whether the real samples are transformed in pairs.
        self._points = self._length // 2 if self._is_packed else self._length
        chain = [x for x in ancestors([builder.result], [y]) if x.depends_on_inputs and x.size == y.size]
        self._steps = _steps_along(y, chain[1:])
        self._floats: list[Array] = []  # The parts of the array b.
        self.inputs = [builder[self._signals.value]]
        self.scratch = Tensor((4 * self._points,), FLOAT)

    def _table(self, numbers: Array) -> str:
        """Add constants to the array b, and return a pointer to them."""
        self._floats.append(numbers)
        return f"(b + {sum(map(len, self._floats[:-1]))})"

    def _read_frame(self) -> str:
        value, before, mode = self._signals
        samples = value.size // _loop_shape(self._y)[0]
        window = evaluate([self._y.inputs[1]], {})[0]
        position = "m"
        if mode == "reflect":
            position = f"(m < 0 ? -m : m < {samples} ? m : {2 * samples - 2} - m)"
        sample = f"a[n * {samples} + {position}]"
        if (window != 1).any():
            sample += f" * {self._table(window)}[i]"
        conditions = [f"m >= 0 && m < {samples}"] if mode == "constant" else []
        if len(window) < self._length:
            conditions.append(f"i < {len(window)}")
        if conditions:
            sample = f"{' && '.join(conditions)} ? {sample} : 0.0f"
        store = f"scratch[i] = {sample};" if self._is_packed else f"scratch[2 * i] = {sample};\nscratch[2 * i + 1] = 0;"
        start = linear_sum([("t", self._y.attrs["stride"]), ("i", 1)], -before)
        return loop("i", self._length, f"const int32_t m = {start};", store)

    def _through_steps(self, first: str, steps: Sequence[_Step]) -> tuple[str, str]:
        """Return the code that takes the number `first` through the last steps, and the expression of the result."""
        lines = [f"float value = {first};"]
        for y, _, constants, floor in steps:
            if floor is not None:
                lines.append("top = value > top || value != value ? value : top;")
            elif y.op in FORMULAS:
                operands = [self._constant(constants[x]) if x in constants else "value" for x in y.inputs]
                names = ", ".join(f"{name} = {operand}" for name, operand in zip("pq", operands, strict=False))
                lines.append(block("", f"const float {names};", f"value = {formula_of(y)};"))
        params = self._steps[-1].node.quant_params
        return "\n".join(lines), fixed_point.quantized("value", params) if params else "value"

    def _stored(self) -> str:
        return f"y[{linear_sum(zip('ntkj', _result_strides(self._steps[-1], self._y) or (), strict=True))}]"

    def _finish(self, first: str) -> str:
        code, result = self._through_steps(first, self._steps)
        return f"{code}\n{self._stored()} = {result};"

    def _with_floor(self, frame_loop: str) -> str:
        """Return the loop, and after it that which raises the results to their floor, if a step has one."""
        floors = [(index, step.floor) for index, step in enumerate(self._steps) if step.floor is not None]
        if not floors:
            return frame_loop
        ((index, floor),) = floors
        code, least = self._through_steps(f"top + {number(floor)}", self._steps[index + 1 :])
        stored = self._stored()
        raising = "\n".join([code, block(f"if (!({stored} >= {least}))", f"{stored} = {least};")])
        for name, count in reversed(list(zip("ntkj", _loop_shape(self._y), strict=True))):
            raising = loop(name, count, raising)
        return f"float top = -INFINITY;\n{frame_loop}\n{raising}"

    def _constant(self, data: Array) -> str:
        if data.size == 1:
            return number(data.item())
        return f"{self._table(data.ravel())}[{'t' if data.shape[1] > 1 else 'k'}]"

    def _sum_bands(self, bands: Array) -> str:
        """Only the weights from each band's first bin to its last are stored. The array c has those bins' bounds."""
        is_used = bands != 0
        starts = is_used.argmax(0)
        ends = np.where(is_used.any(0), len(bands) - is_used[::-1].argmax(0), starts)
        weights = np.concatenate([bands[start:end, k] for k, (start, end) in enumerate(zip(starts, ends, strict=True))])
        self.inputs.append(constant_tensor(np.stack([starts, ends], 1), np.int16 if len(bands) < 2**15 else INT))
        terms = block("for (int32_t i = c[2 * k]; i < c[2 * k + 1]; i++)", "sum += magnitudes[i] * *weight++;")
        each_band = loop("k", len(starts), "float sum = 0.0f;", terms, self._finish("sum"))
        return f"const float *weight = {self._table(weights)};\n{each_band}"

    def code(self) -> str:
        quarter = math.lcm(self._length, 4) // 4
        cosines = f"{self._table(np.sin(np.pi / 2 * np.arange(quarter, -1, -1) / quarter))}, {quarter}"
        other_half = f"scratch + {2 * self._points}"
        lines = [self._read_frame(), f"const float *z = fft(scratch, {other_half}, {self._points}, {cosines});"]

        def each_bin(body: str) -> str:
            read = f"const fft_number bin = fft_bin(z, {self._length}, k, {cosines});"
            return loop("k", self._length // 2 + 1, read, body)

        power, bands = self._y.attrs["power"], self._y.inputs[2]
        squared = "bin.re * bin.re + bin.im * bin.im"
        magnitude = {1: f"sqrtf({squared})", 2: squared}.get(power, f"powf({squared}, {number(power / 2)})")
        if not power:
            lines.append(each_bin(loop("j", 2, self._finish("j ? bin.im : bin.re"))))
        elif ops.if_given(bands):
            lines.append(f"float *magnitudes = z == scratch ? {other_half} : scratch;")
            lines += [each_bin(f"magnitudes[k] = {magnitude};"), self._sum_bands(evaluate([bands], {})[0])]
        else:
            lines.append(each_bin(self._finish(magnitude)))
        signals, frames, _, _ = _loop_shape(self._y)
        code = self._with_floor(loop("n", signals, loop("t", frames, *lines)))
        self.inputs.insert(1, constant_tensor(np.concatenate(self._floats), FLOAT))
        return code


def emit(builder: Builder, y: Value, *_: Value) -> Tensor:
    frames = _Loop(builder, y)
    code = frames.code()
    return builder.multi_output_node(code, frames.inputs, [builder.result, frames.scratch])[0]
