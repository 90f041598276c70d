"""Makes dynamic dimensions static: on request, or where a pass or a backend cannot do without their values."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TypeVar

from mslite_train.compiler.ir.graph import Graph, rebuild, rewrite
from mslite_train.compiler.ir.scopes import scope
from mslite_train.compiler.ir.sizes import (
    Binding,
    Dimensions,
    Guard,
    StaticSizeError,
    TiedSizesError,
    bind,
    is_dynamic,
    is_equal,
    map_sizes,
)
from mslite_train.compiler.ir.value import Value, empty
from mslite_train.errors import Error, ModelError

T = TypeVar("T")

_logger = logging.getLogger("mslite_train.compiler")


def with_static_sizes(graph: Graph, sizes: Binding, examples: Binding | None = None) -> Graph:
    """Return the graph with those dimensions static. The others get a `Dimensions` of their own, with the same guards.

    `examples` gives some of those others a new example. Raise a ModelError clause if the sizes break a guard.
    """
    old = graph.dimensions
    new = Dimensions()
    examples = {**old.examples, **(examples or {})}
    binding = {name: sizes[name] if name in sizes else new.add(name, size) for name, size in examples.items()}
    for guard, layer in old.guards.items():
        with scope(layer):
            if not _assume(guard, binding):
                raise ModelError(describe_guard(guard, layer))

    def bound(item: T) -> T:
        return map_sizes(lambda size: bind(size, binding), item)  # type: ignore[no-any-return]

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        attrs = {name: bound(item) for name, item in y.attrs.items() if is_dynamic(item)}
        return rebuild(y, inputs, **attrs)

    leaves = {
        x: replace(x, shape=bound(x.shape)) if x.data is None else empty(bound(x.shape), x.dtype)
        for x in graph.values()
        if not x.op and is_dynamic(x.shape)
    }
    graph = rewrite(graph, rule, leaves, rewrites_masks=True)
    penalties = tuple(penalty._replace(divisor=bound(penalty.divisor)) for penalty in graph.activity_regularizers)
    return replace(graph, activity_regularizers=penalties, dimensions=new)


def _assume(guard: Guard, binding: Binding) -> bool:
    size = bind(guard.size, binding)
    return size >= 0 if guard.relation == ">=" else is_equal(size, 0) == (guard.relation == "==")


def describe_guard(guard: Guard, layer: str) -> str:
    """Return a clause that says what the model needs of its sizes."""
    return f"its layer {layer!r} needs {guard}" if layer else f"it needs {guard}"


def as_dynamic_as_possible(
    action: Callable[[Mapping[str, str]], T], names: Collection[str], batch: str | None
) -> tuple[T, dict[str, str]]:
    """Call `action` with the dimensions that have to be static, which are more each time that it fails.

    Each comes with a clause that says why. Return the action's result, and those clauses.
    The dimension `batch` is given up last.
    """
    static: dict[str, str] = {}
    while dynamic := [name for name in names if name not in static]:
        try:
            return action(static), static
        except StaticSizeError as error:
            culprits = [name for name in dynamic if name in error.names] or dynamic
            reason = str(error)
            _logger.debug("A dimension has to be static.", exc_info=True)
        except (TiedSizesError, Error, TypeError, ValueError) as error:
            # If the sizes are not the cause, the last call raises the same error with all of them static.
            culprits = dynamic
            reason = str(error).rstrip(".")
            _logger.debug("The build with dynamic dimensions has failed.", exc_info=True)
        static |= dict.fromkeys([name for name in culprits if name != batch] or culprits, reason)
    return action(static), static
