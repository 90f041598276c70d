"""The C loop for a spectrogram, which holds one frame at a time. `fft.h` has the transform.

The loop also does the work of the nodes around it. It reads the signal as it was before its padding. Each number goes
through the element-wise nodes that follow, such as a logarithm and the conversion to int8, straight to its position
after any transposes.

The C code counts signals by n, frames by t, a frame's samples by i, bins or bands by k, and a bin's parts by j.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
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
from mslite_train.compiler.passes.patterns import count_readers
from mslite_train.compiler.passes.spectrogram_fusion import element_indices, moved_indices, strides_in

_LAYOUT_OPS = (ops.reshape, ops.transpose)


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
    constants: Mapping[Value, Array]  # Its other operands, with a number for each k.


def _steps_along(spectrogram: Value, chain: Sequence[Value]) -> Iterator[_Step]:
    """Yield the spectrogram, and the nodes of `chain` up to the first that the loop cannot compute."""
    step = _Step(spectrogram, element_indices(spectrogram), {})
    yield step
    for y in chain:
        x = step.node
        if y.op in _LAYOUT_OPS:
            step = _Step(y, moved_indices(y, step.indices), {})
        else:
            is_float_formula = y.op in FORMULAS and y.dtype.kind == "f" and not y.quant_params
            others = {other: np.asarray(other.data) for other in y.inputs if other is not x}
            has_float_constants = all(data.dtype == FLOAT and not other.quant_params for other, data in others.items())
            if x.quant_params or y.shape != x.shape or not has_float_constants:
                return
            arranged = {other: _in_loop_order(data, step.indices, spectrogram) for other, data in others.items()}
            varies_only_with_k = all((data == data[:1, :1, :, :1]).all() for data in arranged.values())
            if not (is_float_formula or y.op is ops.convert) or not varies_only_with_k:
                return
            step = _Step(y, step.indices, {other: data[0, 0, :, 0] for other, data in arranged.items()})
        yield step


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
        self._steps = list(_steps_along(y, [x for x in ancestors([builder.result], [y]) if x.depends_on_inputs][1:]))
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

    def _finish(self, first: str) -> str:
        """Return the code that takes the number `first` through the steps, and stores it."""
        lines = [f"float value = {first};"]
        for y, _, constants in self._steps:
            if y.op in FORMULAS:
                operands = [self._constant(constants[x]) if x in constants else "value" for x in y.inputs]
                names = ", ".join(f"{name} = {operand}" for name, operand in zip("pq", operands, strict=False))
                lines.append(block("", f"const float {names};", f"value = {formula_of(y)};"))
        last = self._steps[-1]
        params = last.node.quant_params
        index = linear_sum(zip("ntkj", _result_strides(last, self._y) or (), strict=True))
        return "\n".join([*lines, f"y[{index}] = {fixed_point.quantized('value', params) if params else 'value'};"])

    def _constant(self, by_band: Array) -> str:
        return number(by_band[0]) if (by_band == by_band[0]).all() else f"{self._table(by_band)}[k]"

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
        self.inputs.insert(1, constant_tensor(np.concatenate(self._floats), FLOAT))
        signals, frames, _, _ = _loop_shape(self._y)
        return loop("n", signals, loop("t", frames, *lines))


def emit(builder: Builder, y: Value, *_: Value) -> Tensor:
    frames = _Loop(builder, y)
    code = frames.code()
    return builder.multi_output_node(code, frames.inputs, [builder.result, frames.scratch])[0]
