"""How far the result of a convolution or a pool must lie before its input, so that it can overwrite that as it goes."""

from __future__ import annotations

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Shape


def window_lead(window: ops.Window, input_shape: Shape, output_shape: Shape, pixels_at_once: int = 1) -> int:
    """Return the lead in elements, for a kernel that writes the pixels of NHWC images in order.

    Once the kernel begins a pixel, it has written at most that pixel and the next `pixels_at_once - 1`. All that must
    end before the first input that the pixel's window can read. Later windows are then safe too, by their own terms.
    """
    samples, height, width, channels = input_shape
    starts = [
        (np.arange(count) * stride - before).clip(min=0)
        for count, stride, (before, _) in zip(output_shape[1:3], window.strides, window.pads, strict=True)
    ]
    sample, top, left = np.ix_(np.arange(samples), *starts)
    first_read = (((sample * height + top) * width + left) * channels).ravel()
    written = (np.arange(first_read.size) + pixels_at_once) * output_shape[3]
    return int((written - first_read).max(initial=0))
