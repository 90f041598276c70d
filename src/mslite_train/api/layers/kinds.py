"""The layers of `mt.layers`. Each class lists Keras's arguments with their defaults, and the frontend does the rest."""

# ruff: noqa: RUF012 (`Layer` declares `arguments` as a ClassVar.)

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from mslite_train.api.layers.config import Namer
from mslite_train.api.layers.layer import REQUIRED, Layer, Node
from mslite_train.api.layers.options import keras_object
from mslite_train.errors import InputError


def _weight_options(*, activity: bool = True, **initializers: str) -> dict[str, Any]:
    """Return the options of the weights that start with these `initializers`, in Keras's order."""
    options: dict[str, Any] = {f"{stem}_initializer": name for stem, name in initializers.items()}
    stems = [stem for stem in initializers if not stem.startswith("moving")]
    options |= {f"{stem}_regularizer": None for stem in stems}
    if activity:
        options["activity_regularizer"] = None
    return options | {f"{stem}_constraint": None for stem in stems}


_GLOROT = "glorot_uniform"
_ACTIVATION_AND_BIAS = {"activation": None, "use_bias": True}
_KERNEL_AND_BIAS = _weight_options(kernel=_GLOROT, bias="zeros")
_WINDOW = {"kernel_size": REQUIRED, "strides": 1, "padding": "valid"}
_LAYOUT = {"data_format": None}
_SEED = {"seed": None}
_SCALE_AND_SHIFT = {"epsilon": 1e-3, "center": True, "scale": True}
_GAMMA_AND_BETA = _weight_options(activity=False, beta="zeros", gamma="ones")
_RECURRENT_WEIGHTS = _weight_options(kernel=_GLOROT, recurrent="orthogonal", bias="zeros")
_GATED = {"units": REQUIRED, "activation": "tanh", "recurrent_activation": "sigmoid", "use_bias": True}
_DROPOUTS = {"dropout": 0.0, "recurrent_dropout": 0.0, **_SEED}
_FILL = {"fill_mode": "reflect", "interpolation": "bilinear", **_SEED, "fill_value": 0.0, **_LAYOUT}
_VALUE_RANGE = {"value_range": (0, 255)}
_SEQUENCES = {"return_sequences": False, "return_state": False, "go_backwards": False, "unroll": False}


class _Windowed(Layer):
    """A convolution or a pool."""

    def check(self) -> None:
        is_causal_allowed = self.kind == "Conv1D" and self.options["data_format"] != "channels_first"
        if self.options["padding"] not in ("valid", "same", "causal" if is_causal_allowed else "valid"):
            raise InputError(f"padding must be 'valid' or 'same', got {self.options['padding']!r}.")
        if np.max(self.options["strides"] or 1) > 1 and np.max(self.options.get("dilation_rate", 1)) > 1:
            raise InputError("strides above 1 do not go with a dilation_rate above 1.")
        groups = self.options.get("groups", 1)
        if groups < 1 or self.options.get("filters", 1) % groups:
            raise InputError("filters must be a multiple of groups.")


class _Merge(Layer):
    takes_list = True

    def check_call(self, node: Node) -> None:
        super().check_call(node)
        if self.kind in ("Subtract", "Dot") and len(node.inputs) != 2:
            raise InputError(f"{self!r} takes two tensors, got {len(node.inputs)}.")


class _Border(Layer):
    """It pads or crops. Its first argument becomes what Keras stores: a width before and after, for each axis."""

    def check(self) -> None:
        option = self.positional_names[0]
        widths = self.options[option]
        sides = [widths] if self.kind.endswith("1D") else _as_pair(option, widths)
        pairs = [_as_pair(option, side) for side in sides]
        if not all(isinstance(width, int) for pair in pairs for width in pair):
            raise InputError(f"{option} must have integers, got {widths!r}.")
        self.options[option] = pairs[0] if len(pairs) == 1 else pairs


def _as_pair(option: str, widths: object) -> list[Any]:
    if isinstance(widths, list) and len(widths) != 2:
        raise InputError(f"{option} must be a number, or come in pairs.")
    return widths if isinstance(widths, list) else [widths, widths]


class Dense(Layer):
    arguments = {"units": REQUIRED, **_ACTIVATION_AND_BIAS, **_KERNEL_AND_BIAS}


class Embedding(Layer):
    arguments = {
        "input_dim": REQUIRED,
        "output_dim": REQUIRED,
        **_weight_options(activity=False, embeddings="uniform"),
        "mask_zero": False,
    }


class Conv1D(_Windowed):
    arguments = (
        {"filters": REQUIRED, **_WINDOW, **_LAYOUT, "dilation_rate": 1, "groups": 1}
        | _ACTIVATION_AND_BIAS
        | _KERNEL_AND_BIAS
    )


class Conv2D(_Windowed):
    arguments = Conv1D.arguments


class Conv3D(_Windowed):
    arguments = Conv1D.arguments


class DepthwiseConv1D(_Windowed):
    arguments = {
        **_WINDOW,
        "depth_multiplier": 1,
        **_LAYOUT,
        "dilation_rate": 1,
        **_ACTIVATION_AND_BIAS,
    } | _weight_options(depthwise=_GLOROT, bias="zeros")


class DepthwiseConv2D(_Windowed):
    arguments = DepthwiseConv1D.arguments


class SeparableConv1D(_Windowed):
    arguments = (
        {"filters": REQUIRED, **_WINDOW, **_LAYOUT, "dilation_rate": 1, "depth_multiplier": 1}
        | _ACTIVATION_AND_BIAS
        | _weight_options(depthwise=_GLOROT, pointwise=_GLOROT, bias="zeros")
    )


class SeparableConv2D(_Windowed):
    arguments = SeparableConv1D.arguments


class Conv1DTranspose(_Windowed):
    arguments = (
        {"filters": REQUIRED, **_WINDOW, "output_padding": None, **_LAYOUT, "dilation_rate": 1}
        | _ACTIVATION_AND_BIAS
        | _KERNEL_AND_BIAS
    )


class Conv2DTranspose(_Windowed):
    arguments = Conv1DTranspose.arguments


class MaxPooling1D(_Windowed):
    arguments = {"pool_size": 2, "strides": None, "padding": "valid", **_LAYOUT}


class MaxPooling2D(_Windowed):
    arguments = MaxPooling1D.arguments


class MaxPooling3D(_Windowed):
    arguments = MaxPooling1D.arguments


class AveragePooling1D(_Windowed):
    arguments = {**MaxPooling1D.arguments, "pool_size": REQUIRED}


class AveragePooling2D(_Windowed):
    arguments = AveragePooling1D.arguments


class AveragePooling3D(_Windowed):
    arguments = AveragePooling1D.arguments


class GlobalMaxPooling1D(Layer):
    arguments = {**_LAYOUT, "keepdims": False}


class GlobalMaxPooling2D(Layer):
    arguments = GlobalMaxPooling1D.arguments


class GlobalMaxPooling3D(Layer):
    arguments = GlobalMaxPooling1D.arguments


class GlobalAveragePooling1D(Layer):
    arguments = GlobalMaxPooling1D.arguments


class GlobalAveragePooling2D(Layer):
    arguments = GlobalAveragePooling1D.arguments


class GlobalAveragePooling3D(Layer):
    arguments = GlobalAveragePooling1D.arguments


class ZeroPadding1D(_Border):
    arguments = {"padding": 1, **_LAYOUT}


class ZeroPadding2D(_Border):
    arguments = ZeroPadding1D.arguments


class Cropping1D(_Border):
    arguments = {"cropping": (1, 1)}


class Cropping2D(_Border):
    arguments = {"cropping": ((0, 0), (0, 0)), **_LAYOUT}


class UpSampling1D(Layer):
    arguments = {"size": 2}


class UpSampling2D(Layer):
    arguments = {"size": 2, **_LAYOUT, "interpolation": "nearest"}


class BatchNormalization(Layer):
    arguments = {"axis": -1, "momentum": 0.99, **_SCALE_AND_SHIFT} | _weight_options(
        activity=False, beta="zeros", gamma="ones", moving_mean="zeros", moving_variance="ones"
    )


class LayerNormalization(Layer):
    arguments = {"axis": -1, **_SCALE_AND_SHIFT, **_GAMMA_AND_BETA}


class GroupNormalization(Layer):
    arguments = {"groups": 32, "axis": -1, **_SCALE_AND_SHIFT, **_GAMMA_AND_BETA}


class RMSNormalization(Layer):
    arguments = {"axis": -1, "epsilon": 1e-6}


class UnitNormalization(Layer):
    arguments = {"axis": -1}


class Normalization(Layer):
    """Without `mean` and `variance`, the first `fit` adapts it to the training samples."""

    arguments = {"axis": -1, "mean": None, "variance": None, "invert": False}

    def check(self) -> None:
        mean, variance = self.options["mean"], self.options["variance"]
        if (mean is None) != (variance is None) or np.shape(mean) != np.shape(variance):
            raise InputError("mean and variance go together, and have one shape.")
        if variance is not None and np.min(variance) < 0:
            raise InputError("variance must not be negative.")


class Rescaling(Layer):
    arguments = {"scale": REQUIRED, "offset": 0.0}


class Resizing(Layer):
    arguments = {"height": REQUIRED, "width": REQUIRED, "interpolation": "bilinear"}


class CenterCrop(Layer):
    arguments = {"height": REQUIRED, "width": REQUIRED, **_LAYOUT}


class MelSpectrogram(Layer):
    arguments = {
        "fft_length": 2048,
        "sequence_stride": 512,
        "sequence_length": None,
        "window": "hann",
        "sampling_rate": 16000,
        "num_mel_bins": 128,
        "min_freq": 20.0,
        "max_freq": None,
        "power_to_db": True,
        "top_db": 80.0,
        "mag_exp": 2.0,
        "min_power": 1e-10,
        "ref_power": 1.0,
    }


class STFTSpectrogram(Layer):
    """Its kernels train, as in Keras. With `trainable=False` it is a fixed spectrogram, which exports as an FFT."""

    arguments = (
        {"mode": "log", "frame_length": 256, "frame_step": None, "fft_length": None, "window": "hann"}
        | {"periodic": False, "scaling": "density", "padding": "valid", "expand_dims": False}
        | _LAYOUT
    )

    def check(self) -> None:
        length = self.options["frame_length"]
        if length < 2 or not (self.options["frame_step"] or 1) <= length <= (self.options["fft_length"] or length):
            raise InputError("frame_length must be at least 2, at least frame_step, and at most fft_length.")
        if self.options["padding"] not in ("valid", "same"):
            raise InputError("padding must be 'valid' or 'same'.")


class Activation(Layer):
    arguments = {"activation": REQUIRED}


class ReLU(Layer):
    arguments = {"max_value": None, "negative_slope": 0.0, "threshold": 0.0}


class LeakyReLU(Layer):
    arguments = {"negative_slope": 0.3}


class PReLU(Layer):
    arguments = {**_weight_options(activity=False, alpha="zeros"), "shared_axes": None}


class ELU(Layer):
    arguments = {"alpha": 1.0}


class Softmax(Layer):
    arguments = {"axis": -1}


class Dropout(Layer):
    arguments = {"rate": REQUIRED, "noise_shape": None, **_SEED}


class _SpatialDropout(Layer):
    def entry(self, namer: Namer) -> dict[str, Any]:
        entry = super().entry(namer)
        del entry["config"]["trainable"]  # Keras's class does not take it.
        return entry


class SpatialDropout1D(_SpatialDropout):
    arguments = {"rate": REQUIRED, **_SEED}


class SpatialDropout2D(_SpatialDropout):
    arguments = {"rate": REQUIRED, **_LAYOUT, **_SEED}


class AlphaDropout(Layer):
    arguments = Dropout.arguments


class GaussianDropout(Layer):
    arguments = {"rate": REQUIRED, **_SEED}


class GaussianNoise(Layer):
    arguments = {"stddev": REQUIRED, **_SEED}


class RandomFlip(Layer):
    arguments = {"mode": "horizontal_and_vertical", **_SEED, **_LAYOUT}


class RandomRotation(Layer):
    arguments = {"factor": REQUIRED, **_FILL}


class RandomZoom(Layer):
    arguments = {"height_factor": REQUIRED, "width_factor": None, **_FILL}


class RandomTranslation(Layer):
    arguments = {"height_factor": REQUIRED, "width_factor": REQUIRED, **_FILL}


class RandomShear(Layer):
    arguments = {
        "x_factor": 0.0,
        "y_factor": 0.0,
        "interpolation": "bilinear",
        "fill_mode": "reflect",
        "fill_value": 0.0,
        **_LAYOUT,
        **_SEED,
    }


class RandomCrop(Layer):
    """A prediction gets the centre of the image."""

    arguments = {"height": REQUIRED, "width": REQUIRED, **_SEED, **_LAYOUT}

    def entry(self, namer: Namer) -> dict[str, Any]:
        """Keras's own layer does nothing in a prediction, so a CenterCrop follows it."""
        crop = super().entry(namer)
        name = crop["config"]["name"]
        window = {key: item for key, item in crop["config"].items() if key != "seed"}
        centre = keras_object(self.module, "CenterCrop", window | {"name": f"{name}_centre"})
        return keras_object("keras", "Sequential", {"name": name, "layers": [crop, centre]})


class RandomBrightness(Layer):
    arguments = {"factor": REQUIRED, **_VALUE_RANGE, **_SEED}


class RandomContrast(Layer):
    """As in Keras, one number only raises the contrast. A `factor` of (0.2, 0.2) also lowers it."""

    arguments = RandomBrightness.arguments


class RandomColorDegeneration(Layer):
    arguments = {"factor": REQUIRED, **_VALUE_RANGE, **_LAYOUT, **_SEED}


class RandomGrayscale(Layer):
    arguments = {"factor": 0.5, **_LAYOUT, **_SEED}


class RandomInvert(Layer):
    arguments = {"factor": 1.0, **_VALUE_RANGE, **_SEED, **_LAYOUT}


class Flatten(Layer):
    arguments = _LAYOUT


class Reshape(Layer):
    arguments = {"target_shape": REQUIRED}


class Permute(Layer):
    arguments = {"dims": REQUIRED}


class RepeatVector(Layer):
    arguments = {"n": REQUIRED}


class Identity(Layer):
    """Passes its input on. It can give a name to an output."""


class Add(_Merge):
    """Adds a list of tensors."""


class Subtract(_Merge):
    """Subtracts the second of two tensors from the first."""


class Multiply(_Merge):
    """Multiplies a list of tensors."""


class Average(_Merge):
    """Averages a list of tensors."""


class Maximum(_Merge):
    """Takes the largest of a list of tensors, element by element."""


class Minimum(_Merge):
    """Takes the smallest of a list of tensors, element by element."""


class Concatenate(_Merge):
    arguments = {"axis": -1}


class Dot(_Merge):
    arguments = {"axes": REQUIRED, "normalize": False}


class Masking(Layer):
    arguments = {"mask_value": 0.0}


class SimpleRNN(Layer):
    arguments = (
        {"units": REQUIRED, "activation": "tanh", "use_bias": True} | _RECURRENT_WEIGHTS | _DROPOUTS | _SEQUENCES
    )


class GRU(Layer):
    arguments = {**_GATED, **_RECURRENT_WEIGHTS, **_DROPOUTS, **_SEQUENCES, "reset_after": True}


class LSTM(Layer):
    arguments = {**_GATED, **_RECURRENT_WEIGHTS, **_DROPOUTS, **_SEQUENCES, "unit_forget_bias": True}


class Bidirectional(Layer):
    arguments = {"layer": REQUIRED, "merge_mode": "concat"}

    def check(self) -> None:
        forward = self.options["layer"]
        if not isinstance(forward, SimpleRNN | GRU | LSTM):
            raise InputError("layer must be a SimpleRNN, a GRU or an LSTM.")
        for key, direction in (("layer", "forward"), ("backward_layer", "backward")):
            layer = self.options[key] = copy.deepcopy(forward)
            layer.name = f"{direction}_{forward.name or forward.kind.lower()}"
        self.options["backward_layer"].options["go_backwards"] = not forward.options["go_backwards"]


class TimeDistributed(Layer):
    arguments = {"layer": REQUIRED}


class MultiHeadAttention(Layer):
    arguments = {"num_heads": REQUIRED, "key_dim": REQUIRED, "value_dim": None, "dropout": 0.0, "use_bias": True} | {
        "output_shape": None,
        **_KERNEL_AND_BIAS,
    }


KINDS = [name for name, item in globals().items() if name[0] != "_" and getattr(item, "__module__", "") == __name__]

# Keras's other names for the same layers.
MaxPool1D, MaxPool2D, AvgPool1D, AvgPool2D = MaxPooling1D, MaxPooling2D, AveragePooling1D, AveragePooling2D
GlobalMaxPool1D, GlobalMaxPool2D = GlobalMaxPooling1D, GlobalMaxPooling2D
GlobalAvgPool1D, GlobalAvgPool2D = GlobalAveragePooling1D, GlobalAveragePooling2D
