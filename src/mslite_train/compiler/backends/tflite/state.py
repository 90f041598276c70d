"""Writes state that stays inside a .tflite file, for a source that had it so: fused LSTMs, and variables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mslite_train.compiler.backends.builder import Builder, Emitter
from mslite_train.compiler.backends.program import ABSENT, Node, Program, Tensor, constant_tensor
from mslite_train.compiler.ir import FLOAT, Op, Value
from mslite_train.compiler.passes.fused_lstm import CELL_PARAMS, HIDDEN_PARAMS, Gates, fused_lstm

RESOURCE = np.dtype(object)  # The type of a variable's handle.
_ACTIVATION_CODES = {("affine", 1.0, 0.0): 0, ("relu",): 1, ("clip", -1.0, 1.0): 2, ("clip", 0.0, 6.0): 3, ("tanh",): 4}


def _emit_lstm(builder: Builder, y: Value, x: Value, *weights: Value) -> Tensor:
    is_int8 = bool(y.quant_params)

    def stored(values: Sequence[Value]) -> list[Tensor]:
        """With floats around it, int8 weights would ask for a hybrid kernel, which TFLite Micro lacks."""
        return [
            builder.node("DEQUANTIZE", w, like=Tensor(w.shape, FLOAT)) if w.quant_params and not is_int8 else builder[w]
            for w in values
        ]

    input_weights, recurrent_weights, biases = map(stored, Gates.of(weights))
    state_shape = x.shape[1 if y.attrs["time_first"] else 0], y.shape[2]
    states = [
        Tensor(state_shape, params.dtype if params else FLOAT, quant_params=params, is_variable=True)
        for params in ((HIDDEN_PARAMS, CELL_PARAMS) if is_int8 else (None, None))
    ]
    peepholes, projection, layer_norms = [ABSENT] * 3, [ABSENT] * 2, [ABSENT] * 4
    inputs = [builder[x], *input_weights, *recurrent_weights, *peepholes, *biases, *projection, *states, *layer_norms]
    cell = y.attrs["cell"]
    options = {"squash": _ACTIVATION_CODES[cell.activations[-1]], "clip": cell.cell_clip}
    result = builder.node("UNIDIRECTIONAL_SEQUENCE_LSTM", *inputs, **options, time_first=y.attrs["time_first"])
    if is_int8:  # The kernel reads the hidden state's scale from the last of five. The others are for layer norms.
        unused = [Tensor((0,), FLOAT) for _ in range(4)]
        builder.nodes[-1].intermediates = [*unused, Tensor((0,), HIDDEN_PARAMS.dtype, quant_params=HIDDEN_PARAMS)]
    return result


EMITTERS: dict[Op, Emitter] = {fused_lstm: _emit_lstm}


def with_variables(programs: Sequence[Program]) -> list[Program]:
    """Return the file's subgraphs with the first one's `variables` inside, and a further one that zeroes those."""
    main, *others = programs
    if not main.variables:
        return [main, *others]
    tensors = {x.name: x for x in (*main.inputs, *main.outputs)}
    reads = [Node("CALL_ONCE", [], [], {"body": len(programs)})]
    writes: list[Node] = []
    resets: list[Node] = []
    for name, next_name in main.variables.items():
        state = tensors[name]
        handle, first_handle = Tensor((), RESOURCE), Tensor((), RESOURCE)
        options = {"container": "", "name": name}
        reads += [Node("VAR_HANDLE", [], [handle], options), Node("READ_VARIABLE", [handle], [state])]
        writes.append(Node("ASSIGN_VARIABLE", [handle, tensors[next_name]], []))
        zeros = constant_tensor(np.zeros(state.shape), state.dtype)
        resets += [Node("VAR_HANDLE", [], [first_handle], options), Node("ASSIGN_VARIABLE", [first_handle, zeros], [])]
    main = replace(
        main,
        inputs=[x for x in main.inputs if x.name not in main.variables],
        outputs=[y for y in main.outputs if y.name not in main.variables.values()],
        nodes=[*reads, *main.nodes, *writes],
    )
    return [main, *others, Program([], [], resets)]
