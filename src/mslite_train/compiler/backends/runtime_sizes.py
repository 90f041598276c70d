"""Adds the nodes with which an exported file computes its dynamic sizes, and checks the guards on them.

A backend's `emit` gives a program whose shapes hold size expressions, and in which a tensor may stand for a list of
such sizes or for a range of positions. Here each of those tensors becomes integer arithmetic on the shapes of others.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mslite_train.compiler import ops
from mslite_train.compiler.backends.program import Node, Program, Tensor, constant_tensor
from mslite_train.compiler.ir import DType, Shape, scope
from mslite_train.compiler.ir.sizes import (
    Binding,
    Dimensions,
    Factor,
    Guard,
    Size,
    bind,
    is_dynamic,
    larger,
    lower_bound,
    map_sizes,
    smaller,
)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How a file format computes with sizes.

    `operations` has a function `(output, *inputs) -> nodes` for each of: shape, gather, add, subtract, multiply, min,
    max, concat, tile, cumsum, reshape, cast, and these:

    - divide and remainder, by a positive number. They may round either way for a negative one.
    - squeeze, which makes a scalar of a vector with one entry.
    - check, which copies its first input if the second is its shape, and else fails. No runtime may optimize it away.
    """

    dtype: DType  # The integer type of sizes.
    operations: Mapping[str, Callable[..., Sequence[Node]]]
    reshape_op: str  # The operator whose second input is a target shape, which may have a -1.
    zero_copies_size: bool = False  # Whether a 0 in such a target stands for the input's size along that axis.
    checks_static_axes: bool = False  # Whether the runtimes refuse an input with another size along a static axis.


def single_node(op: str, *last_inputs: Tensor, **attrs: Any) -> Callable[..., list[Node]]:
    """Return an entry for `Dialect.operations` that is the one node `op`."""
    return lambda output, *inputs: [Node(op, [*inputs, *last_inputs], [output], attrs)]


def with_sizes_computed(
    program: Program, dialect: Dialect, dimensions: Dimensions, pinned_inputs: Collection[Tensor] = ()
) -> Program:
    """Return a program that computes its sizes, and that fails on inputs that break a guard of `dimensions`.

    It also fails if one of `pinned_inputs` has another size along a static axis.
    """
    nodes = [_with_static_attributes(node) for node in program.nodes]  # This may add guards.
    writer = _SizeWriter(dialect)
    replacements = writer.check_inputs(program.inputs, _with_minimums_merged(dimensions), pinned_inputs)
    for node in nodes:
        inputs = [replacements.get(x, x) for x in node.inputs]
        if node.op == dialect.reshape_op and is_dynamic(node.outputs[0].shape):
            inputs[1] = writer.reshape_target(node.outputs[0].shape, inputs[0].shape)
        writer.add(replace(node, inputs=[writer.size_constant(x) if x.size_constant else x for x in inputs]))
    return replace(program, nodes=writer.nodes).pruned()


def declare_shapes(program: Program, defaults: Binding) -> None:
    """Give each tensor the shape that it has at the default sizes, and a label for each of its dynamic axes."""
    for x in program.tensors():
        if is_dynamic(x.shape):
            x.labels = tuple(str(size) if is_dynamic(size) else None for size in x.shape)
            x.shape = tuple(bind(size, defaults) for size in x.shape)


def _with_static_attributes(node: Node) -> Node:
    """No format can compute an attribute or the shape of a stored tensor, so a size in one has to be static."""
    with scope(node.name):
        for x in node.inputs:
            if x.data is not None:
                x.shape = map_sizes(int, x.shape)
        dynamic = {name: map_sizes(int, item) for name, item in node.attrs.items() if is_dynamic(item)}
    return replace(node, attrs={**node.attrs, **dynamic})


def _with_minimums_merged(dimensions: Dimensions) -> list[Guard]:
    """Return the guards, with `height >= 14` for all those that only ask for a large enough height, and so on."""
    minimums: dict[str, int] = {}
    others = []
    for guard in dimensions.guards:
        name, *other_names = guard.size.names
        if guard.relation == ">=" and not other_names and _never_shrinks(guard.size):
            minimums[name] = max(minimums.get(name, 1), _least_size(guard, name, dimensions.examples[name]))
        else:
            others.append(guard)
    excesses = [dimensions[name] - minimum for name, minimum in minimums.items() if minimum > 1]
    return [*(Guard(excess, ">=") for excess in excesses if isinstance(excess, Size)), *others]


def _never_shrinks(size: int) -> bool:
    """Whether the size consists only of sums and quotients that grow with their dimensions."""
    if not isinstance(size, Size):
        return True

    def grows(factor: Factor) -> bool:
        is_quotient = factor.function == "//" and not is_dynamic(factor.operands[1])
        return bool(factor.name) or (is_quotient and _never_shrinks(factor.operands[0]))

    return all(len(monomial) == 1 and n > 0 and grows(monomial[0]) for monomial, n in size.terms.items() if monomial)


def _least_size(guard: Guard, name: str, example: int) -> int:
    return bisect.bisect_left(range(example), True, lo=1, key=lambda size: guard.holds({name: size}))


def _violation(guard: Guard) -> int:
    """Return a size that is zero if the guard holds, and positive if not."""
    if guard.relation == ">=":
        return larger(-guard.size, 0)
    return abs(guard.size) if guard.relation == "==" else 1 - smaller(abs(guard.size), 1)


class _SizeWriter:
    """Collects a program's nodes, among those that compute sizes. A single size is a vector with one entry."""

    def __init__(self, dialect: Dialect) -> None:
        self.nodes: list[Node] = []
        self._dialect = dialect
        self._readable: dict[Size, tuple[Tensor, int]] = {}  # For each size, the first tensor and axis that have it.
        self._cache: dict[object, Tensor] = {}

    def add(self, node: Node) -> None:
        """Add a node of the model. The nodes after it may read the sizes of its results."""
        self.nodes.append(node)
        self._register(node.outputs)

    def _register(self, tensors: Sequence[Tensor]) -> None:
        for x in tensors:
            for axis, size in enumerate(x.shape):
                if isinstance(size, Size):
                    self._readable.setdefault(size, (x, axis))

    def check_inputs(
        self, inputs: Sequence[Tensor], guards: Sequence[Guard], pinned: Collection[Tensor]
    ) -> dict[Tensor, Tensor]:
        """Return a checked copy of each input that needs one. No node that reads it can meet a size that is wrong."""
        self._register(inputs)
        violations = [self._size(_violation(guard)) for guard in guards]
        copies = {}
        for x in inputs:
            is_guarded = violations and is_dynamic(x.shape)
            if not is_guarded and (x not in pinned or self._dialect.checks_static_axes):
                continue
            target = self._size_list(x.shape)
            if is_guarded:  # A broken guard adds one to each size.
                total = functools.reduce(functools.partial(self._arithmetic, "add"), violations)
                target = self._emit("add", target.shape, target, self._arithmetic("min", total, self._size(1)))
            first_new_node = len(self.nodes)
            copies[x] = self._emit("check", x.shape, x, target)
            if is_guarded:  # Runtimes name the node that has failed.
                for node in self.nodes[first_new_node:]:
                    node.name = f"{x.name} needs {' and '.join(map(str, guards))}"
        self._readable.clear()
        self._register([copies.get(x, x) for x in inputs])
        return copies

    def reshape_target(self, shape: Shape, input_shape: Shape = ()) -> Tensor:
        """Return the target of a reshape from `input_shape` to `shape`, with 0 and -1 where they save nodes."""
        target = list(shape)
        if self._dialect.zero_copies_size:
            for axis, (size, input_size) in enumerate(zip(shape, input_shape, strict=False)):
                if size == input_size and is_dynamic(size):
                    target[axis] = 0
        if dynamic_axes := [axis for axis, size in enumerate(target) if is_dynamic(size)]:
            # The -1 is best spent on a size that would need arithmetic.
            unreadable_axes = [axis for axis in dynamic_axes if shape[axis] not in self._readable]
            target[(unreadable_axes or dynamic_axes)[0]] = -1
        return self._size_list(target)

    def size_constant(self, x: Tensor) -> Tensor:
        """Return a computed tensor for `x`, which stands for a list of sizes or for a range of positions."""
        assert x.size_constant
        if x.size_constant.op is ops.iota:
            ones = self._emit("tile", x.shape, self._size(1), self._size(x.shape[0]))
            result = self._emit("add", x.shape, self._emit("cumsum", x.shape, ones), self._size(-1))
        else:
            result = self._size_list(x.size_constant.attrs["entries"])
        if result.dtype != x.dtype:
            result = self._emit("cast", result.shape, result, dtype=x.dtype)
        if not x.shape:
            return self._emit("squeeze", (), result)
        return result if len(x.shape) == 1 else self._emit("reshape", x.shape, result, self._size_list(x.shape))

    def _emit(self, operation: str, shape: Shape, *inputs: Tensor, dtype: DType | None = None) -> Tensor:
        """Add one of the dialect's operations, unless it exists. Without `dtype`, it keeps its first input's type."""
        key = operation, inputs, dtype
        if key not in self._cache:
            if dtype is None:
                self._cache[key] = Tensor(shape, inputs[0].dtype, quant_params=inputs[0].quant_params)
            else:
                self._cache[key] = Tensor(shape, dtype)
            self.nodes += self._dialect.operations[operation](self._cache[key], *inputs)
        return self._cache[key]

    def _arithmetic(self, operation: str, a: Tensor, b: Tensor) -> Tensor:
        return self._emit(operation, (1,), a, b)

    def _integers(self, numbers: Sequence[int]) -> Tensor:
        return self._cache.setdefault(tuple(numbers), constant_tensor(numbers, self._dialect.dtype))

    def _size_list(self, sizes: Sequence[int]) -> Tensor:
        parts: list[Tensor] = []
        for are_dynamic, run in itertools.groupby(sizes, is_dynamic):
            if are_dynamic:
                parts += [self._size(size) for size in run]
            else:
                parts.append(self._integers(list(run)))
        return parts[0] if len(parts) == 1 else self._emit("concat", (len(sizes),), *parts)

    def _size(self, size: int) -> Tensor:
        """Read the size from the shape of a tensor, or else compute it term by term."""
        if not isinstance(size, Size):
            return self._integers([size])
        if size in self._readable:
            x, axis = self._readable[size]
            shape = self._emit("shape", (len(x.shape),), x, dtype=self._dialect.dtype)
            return self._emit("gather", (1,), shape, self._size(axis))
        for readable in self._readable:
            if not is_dynamic(offset := size - readable):
                return self._arithmetic("add", self._size(readable), self._size(offset))
        if size.factor:
            return self._function(size.factor)
        terms = []
        for monomial, coefficient in size.terms.items():
            factors = [self._size(size.dimensions.size_of({(factor,): 1})) for factor in monomial]
            if coefficient != 1 or not factors:
                factors.append(self._size(coefficient))
            terms.append(functools.reduce(functools.partial(self._arithmetic, "multiply"), factors))
        return functools.reduce(functools.partial(self._arithmetic, "add"), terms)

    def _function(self, factor: Factor) -> Tensor:
        """Compute a minimum, a maximum, or a quotient or remainder that rounds down, as Python's do."""
        first, second = factor.operands
        a = self._size(first)
        if factor.function in ("min", "max"):
            return self._arithmetic(factor.function, a, self._size(second))
        b = self._size(larger(second, 1))  # A guard keeps a divisor positive, but this may run before it is checked.
        if lower_bound(first) >= 0:
            return self._arithmetic("divide" if factor.function == "//" else "remainder", a, b)
        shifted = self._arithmetic("add", self._arithmetic("remainder", a, b), b)
        remainder = self._arithmetic("remainder", shifted, b)
        if factor.function == "%":
            return remainder
        return self._arithmetic("divide", self._arithmetic("subtract", a, remainder), b)
