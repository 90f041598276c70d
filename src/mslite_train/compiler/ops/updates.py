"""The operators of the optimizer step.

`sgd`, `adam` and `assign` update their first input, and any optimizer state among the others, in place. Their result is
a placeholder that nothing reads: the graph lists it in `updates`.
"""

from mslite_train.compiler.ir import FLOAT, Op


def _in_place_update(name: str) -> Op:
    return Op(name, lambda *inputs, **attrs: ((1,), FLOAT), compute=None)


# A marker that equals its second input, and records it as the first input's gradient before clipping and weight decay.
gradient_of = Op("gradient_of", lambda weight, gradient: (weight.shape, FLOAT), compute=None)
# Inputs: weight, gradient, learning rate, velocity, momentum, and a flag that gives the first step a rule of its own.
sgd = _in_place_update("sgd")
# Inputs: weight, first and second moment, beta1 ** step, beta2 ** step, learning rate, beta1, beta2, epsilon, gradient.
adam = _in_place_update("adam")
# Inputs: a tensor of state, and its next value.
assign = _in_place_update("assign")
