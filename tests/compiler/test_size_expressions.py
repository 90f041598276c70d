"""The arithmetic of dynamic sizes against Python's integers."""

import itertools
import operator
import random

import numpy as np
import pytest

from mslite_train.compiler.ir.sizes import (
    Dimensions,
    StaticSizeError,
    TiedSizesError,
    analysis,
    bind,
    exact_quotient,
    interval_of,
    is_equal,
    larger,
    lower_bound,
    smaller,
    upper_bound,
)

BINDINGS = [{"a": a, "b": b} for a, b in itertools.product([1, 2, 3, 4, 7, 12, 33], repeat=2)]
ON_SIZES = {min: smaller, max: larger}


def two_dimensions():
    dimensions = Dimensions()
    return dimensions, dimensions.add("a", 12), dimensions.add("b", 7)


def random_expression(draw, depth):
    """Return a function of a binding, and of whether that holds sizes."""
    if not depth:
        leaf = draw.choice(["a", "a", "b", draw.randint(-3, 5)])
        return lambda binding, symbolic: binding.get(leaf, leaf)
    function = draw.choice([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max])
    left, right = random_expression(draw, depth - 1), random_expression(draw, draw.randrange(depth))
    if function in (operator.floordiv, operator.mod):
        divisor = draw.choice([2, 2, 3, 4, 6, -2, "b"])
        return lambda binding, symbolic: function(left(binding, symbolic), binding.get(divisor, divisor))
    return lambda binding, symbolic: (ON_SIZES.get(function, function) if symbolic else function)(
        left(binding, symbolic), right(binding, symbolic)
    )


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_expressions_and_their_bounds_hold_at_every_size(depth):
    draw = random.Random(depth)
    for _ in range(150):
        dimensions, a, b = two_dimensions()
        expression = random_expression(draw, depth)
        size = expression({"a": a, "b": b}, symbolic=True)
        assert not dimensions.guards
        for binding in BINDINGS:
            expected = expression(binding, symbolic=False)
            assert bind(size, binding) == expected, size
            assert lower_bound(size) <= expected <= upper_bound(size), size
            low, high = interval_of(size, {"a": 33, "b": 33})
            assert low <= expected <= high, size


@pytest.mark.parametrize("question", [operator.lt, operator.le, operator.gt, operator.ge, is_equal])
def test_an_answer_holds_wherever_its_guards_do(question):
    draw = random.Random(0)
    for _ in range(120):
        dimensions, a, b = two_dimensions()
        pairs = [(random_expression(draw, 2), random_expression(draw, 1)) for _ in range(2)]
        try:
            answers = [question(*(side({"a": a, "b": b}, symbolic=True) for side in pair)) for pair in pairs]
        except (StaticSizeError, TiedSizesError):
            continue
        assert all(guard.holds(dimensions.examples) for guard in dimensions.guards)
        for binding in BINDINGS:
            expected = [question(*(side(binding, symbolic=False) for side in pair)) for pair in pairs]
            assert (answers == expected) == all(guard.holds(binding) for guard in dimensions.guards)


def test_strides_and_reshapes_simplify():
    _, a, b = two_dimensions()
    assert ((a - 1) // 2 + 1 - 1) // 2 + 1 == (a + 3) // 4
    assert exact_quotient(8 * (a - 2) * (b - 2), 4 * (b - 2)) == 2 * a - 4
    assert exact_quotient(a, 2) is None
    assert smaller(a // 2, a) == a // 2


def test_guards_read_as_conditions():
    dimensions, a, b = two_dimensions()
    assert a > 3
    assert a >= 8
    assert a * 2 <= 40
    assert b < a
    assert int(b % 2) == 1
    assert [*map(str, dimensions.guards)] == ["a >= 8", "2 * a <= 40", "a >= b + 1", "(b % 2) == 1"]


@pytest.mark.parametrize("use", [int, float, range, np.arange, np.zeros, lambda n: 1 / n, lambda n: [0] * n])
def test_a_size_never_passes_for_its_example(use):
    dimensions, a, _ = two_dimensions()
    with pytest.raises((StaticSizeError, TypeError)):
        use(a)
    with analysis():
        assert int(a) == 12
    assert not dimensions.guards
