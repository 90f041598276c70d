"""The .ms emitters for convolutions, pools, batch norms and dropout, and for their gradients.

`kernels.py` lists them in its table, and says how an emitter is called. Images have channels last.
"""

from __future__ import annotations

import itertools
from typing import Any

from mslite_train.compiler import ops
from mslite_train.compiler.backends.ms.writer import Writer
from mslite_train.compiler.ir import Phase, Value
from mslite_train.compiler.ir.sizes import examples_of, is_dynamic
from mslite_train.formats import msfile
from mslite_train.formats.msfile.enums import Format, PadMode


def _pad_mode(writer: Writer, y: Value, x: Value) -> PadMode:
    """Keep "same" padding in a model that only predicts, so that it can be resized. Explicit pads fix its sizes."""
    same = y.attrs["window"].same and y.phase is Phase.FORWARD
    keeps_same = same and not writer.graph.loss and (x.op is not ops.pad or is_dynamic(y.attrs["window"].pads))
    writer.sized |= same and not keeps_same
    return PadMode.SAME if keeps_same else PadMode.PAD


def _stated_pads(window: ops.Window, pad_mode: PadMode) -> tuple[int, ...]:
    """An attribute cannot change with the sizes, so explicit pads that depend on them add a guard."""
    pads = itertools.chain(*window.pads)
    return examples_of(pads) if pad_mode == PadMode.SAME else tuple(map(int, pads))


def convolution(writer: Writer, y: Value, first: Value, second: Value) -> int:
    """Emit a convolution, its filters' gradient, or its transpose, which is also its input's gradient."""
    window = y.attrs["window"]
    groups = y.attrs["groups"]
    pad_mode = _pad_mode(writer, y, first)
    pads = _stated_pads(window, pad_mode)
    filters = y if y.op is ops.filter_gradient else second
    out_channels = int(filters.shape[0])
    in_channels = int(filters.shape[3]) * groups
    attrs = {
        "kernel_size": tuple(map(int, window.size)),
        "stride": window.strides,
        "dilation": window.dilations,
        "group": groups,
    }
    attrs |= {
        "format": Format.NHWC,
        "pad_mode": pad_mode,
        "pad_list": pads,
        "mode": 1,
        "result": y.shape,
    }
    attrs |= {"in_channel": in_channels, "out_channel": out_channels}
    if y.op is ops.conv:
        return writer.node("Conv2DFusion", writer[first], writer[second], **attrs)
    if y.op is ops.filter_gradient:
        return writer.node(
            "Conv2DBackpropFilterFusion", writer[first], writer[second], writer.integers(y.shape), **attrs
        )
    if y.phase is Phase.BACKWARD:
        return writer.node(
            "Conv2DBackpropInputFusion", writer[first], writer[second], writer.integers(y.shape), pad=pads, **attrs
        )
    attrs |= {"in_channel": out_channels, "out_channel": in_channels, "mode": 0, "pad": pads, "output_paddings": (0, 0)}
    return writer.node("Conv2dTransposeFusion", writer[first], writer[second], **attrs)


def pool(writer: Writer, y: Value, *inputs: Value) -> int:
    window = y.attrs["window"]
    kind = "MaxPool" if y.op is ops.max_pool or y.attrs.get("largest") else "AvgPool"
    size, strides = (tuple(map(int, sizes)) for sizes in (window.size, window.strides))
    attrs: dict[str, Any] = {"kernel_size": size, "strides": strides, "format": Format.NHWC, "result": y.shape}
    if y.op is ops.pool_gradient:
        return writer.node(f"{kind}Grad", *(writer[x] for x in inputs), pad_mode=PadMode.VALID, **attrs)
    pad_mode = _pad_mode(writer, y, inputs[0])
    return writer.node(
        f"{kind}Fusion", writer[inputs[0]], pad=_stated_pads(window, pad_mode), pad_mode=pad_mode, **attrs
    )


def batch_norm(writer: Writer, y: Value, *inputs: Value) -> int:
    training = y.attrs["training"]
    # In training, the kernel has an output for each input: the result, the scale, the shift, the mean and the variance.
    outputs = [msfile.Tensor("", x.shape) for x in (inputs[:5] if training else inputs[:1])]
    attrs = {"epsilon": y.attrs["epsilon"], "momentum": y.attrs["momentum"], "mode": int(training)}
    writer.outputs_of[y] = writer.multi_output_node("FusedBatchNorm", [writer[x] for x in inputs], outputs, **attrs)
    return writer.outputs_of[y][0]


def batch_norm_gradient(writer: Writer, y: Value, dy: Value, x: Value, scale: Value, norm: Value) -> int:
    """One node gives the gradients of the input, the scale and the shift. The attribute `of` says which is `y`."""
    if (dy, norm) not in writer.outputs_of:
        _, _, shift, mean, variance = writer.outputs_of[norm]
        inputs = writer[dy], writer[x], writer[scale], mean, variance, shift
        outputs = [msfile.Tensor("", value.shape) for value in (x, scale, scale)]
        writer.outputs_of[dy, norm] = writer.multi_output_node(
            "BatchNormGrad", inputs, outputs, epsilon=y.attrs["epsilon"], is_training=True
        )
    return writer.outputs_of[dy, norm][int(y.attrs["of"])]


def dropout(writer: Writer, y: Value, x: Value) -> int:
    """The node's second output is the mask, which its gradient reads."""
    writer.outputs_of[y] = writer.multi_output_node(
        "Dropout", [writer[x]], [msfile.Tensor("", y.shape)] * 2, keep_prob=y.attrs["keep"]
    )
    return writer.outputs_of[y][0]


def dropout_gradient(writer: Writer, y: Value, dy: Value, forward: Value) -> int:
    _, mask = writer.outputs_of[forward]
    return writer.node("DropoutGrad", writer[dy], mask, result=y.shape, keep_prob=y.attrs["keep"])
