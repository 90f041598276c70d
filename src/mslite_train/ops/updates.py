"""Operators that change their first input, and others that are state. Nothing reads their results."""

from mslite_train.ir import FLOAT, Op


def _update(name: str) -> Op:
    return Op(name, lambda *inputs, **attrs: ((1,), FLOAT), None)


# The weight, its gradient, the rate, the velocity, the momentum, and a flag for a first step that differs.
sgd = _update("sgd")
# The weight, its two moments, both betas to the power of the step, the rate, both betas, epsilon and the gradient.
adam = _update("adam")
# The state, and its next value.
assign = _update("assign")
