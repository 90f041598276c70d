"""Operators that change their first input, and others that are state. Nothing reads the results of those."""

from mslite_train.compiler.ir import FLOAT, Op


def _update(name: str) -> Op:
    return Op(name, lambda *inputs, **attrs: ((1,), FLOAT), None)


# It has the numbers of its second input, and says that they are the gradient of the first, before clipping and decay.
gradient_of = Op("gradient_of", lambda weight, gradient: (weight.shape, FLOAT), None)
# The weight, its gradient, the rate, the velocity, the momentum, and a flag for a first step that differs.
sgd = _update("sgd")
# The weight, its two moments, both betas to the power of the step, the rate, both betas, epsilon and the gradient.
adam = _update("adam")
# The state, and its next value.
assign = _update("assign")
