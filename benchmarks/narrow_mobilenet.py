"""A MobileNetV2 of width 0.35 for a machine that cannot download Keras's weights, cut from timm's of width 1.

Each layer keeps the channels that vary most. Each pointwise convolution is then fitted to the wide net's results by
least squares. That gives real features, though poorer ones than training the narrow net would.
"""

import keras
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

_BLOCKS_BY_STAGE = {1: 2, 2: 3, 3: 4, 4: 3, 5: 3, 6: 1}
_MEAN, _STD = 0.45, 0.225  # Of the pixels that timm's net was trained on, in a range from 0 to 1.
_FITTED_POSITIONS = 20000
_RIDGE = 1e-3


def _wide_net():
    weights = load_file(hf_hub_download("timm/mobilenetv2_100.ra_in1k", "model.safetensors"))
    units = [("", "conv_stem", "bn1"), ("blocks.0.0.", "conv_dw", "bn1"), ("blocks.0.0.", "conv_pw", "bn2")]
    for stage, count in _BLOCKS_BY_STAGE.items():
        for block in (f"blocks.{stage}.{index}." for index in range(count)):
            units += [(block, "conv_pw", "bn1"), (block, "conv_dw", "bn2"), (block, "conv_pwl", "bn3")]
    units.append(("", "conv_head", "bn2"))
    net = keras.applications.MobileNetV2((224, 224, 3), include_top=False, weights=None)
    layers = [layer for layer in net.layers if layer.weights]
    for conv, norm, (block, conv_name, norm_name) in zip(layers[::2], layers[1::2], units, strict=True):
        kernel = weights[f"{block}{conv_name}.weight"].transpose(2, 3, 1, 0)
        conv.set_weights([kernel.reshape(conv.kernel.shape)])
        parts = ("weight", "bias", "running_mean", "running_var")
        norm.set_weights([weights[f"{block}{norm_name}.{part}"] for part in parts])
        norm.epsilon = 1e-5
    return net


def _rows(images):
    """Return the channels at some positions, which are the same for all images of one size."""
    rows = np.asarray(images).reshape(-1, images.shape[-1])
    return rows[np.random.default_rng(0).permutation(len(rows))[:_FITTED_POSITIONS]]


def _least_squares(inputs, targets):
    inputs = (inputs - inputs.mean(0)).astype(float)
    gram = inputs.T @ inputs
    return np.linalg.solve(gram + _RIDGE * gram.diagonal().mean() * np.eye(len(gram)), inputs.T @ targets)


def narrow_net(images):
    """Return the net without its top. Like `images`, which it is fitted on, it takes pixels from 0 to 1."""
    net = keras.applications.MobileNetV2((224, 224, 3), alpha=0.35, include_top=False, weights=None)
    wide, narrow = (images - _MEAN) / _STD, images
    kept_by_width = {}  # The blocks of a stage add their results up, so they keep the same channels.
    for wide_layer, layer in zip(_wide_net().layers[1:], net.layers[1:], strict=True):
        if layer.name.endswith("_expand"):
            wide_shortcut, shortcut = wide, narrow
        if isinstance(layer, keras.layers.Add):
            wide, narrow = wide + wide_shortcut, narrow + shortcut
            continue
        wide = wide_layer.call(wide)
        if not layer.weights:
            narrow = layer.call(narrow)
        elif not isinstance(layer, keras.layers.BatchNormalization):
            conv, wide_kernel = layer, np.asarray(wide_layer.kernel)
        else:
            targets = _rows(wide)
            if isinstance(conv, keras.layers.Conv2D):
                is_projection = conv.name.endswith("_project")
                spreads = (targets if is_projection else targets.clip(0, 6)).std(0)
                kept = np.argsort(-spreads)[: conv.filters]
                if is_projection:
                    kept = kept_by_width.setdefault(len(spreads), kept)
                is_pointwise = conv.kernel_size == (1, 1)
                kernel = _least_squares(_rows(narrow), targets[:, kept]) if is_pointwise else wide_kernel[..., kept]
            else:
                kernel = wide_kernel[:, :, kept]
            conv.set_weights([kernel.reshape(conv.kernel.shape)])
            narrow = conv.call(narrow)
            rows = _rows(narrow)
            layer.set_weights([targets[:, kept].std(0), targets[:, kept].mean(0), rows.mean(0), rows.var(0)])
            narrow = layer.call(narrow)
    return net
