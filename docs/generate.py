"""Writes the reference pages that come from the code: python docs/generate.py. A test checks that they are current."""

import argparse
import enum
import inspect
from pathlib import Path

import mslite_train as mt
from mslite_train import cli
from mslite_train.api.layers.initializers import INITIALIZERS
from mslite_train.api.layers.options import CONSTRAINTS
from mslite_train.compiler.frontends.keras import importer as keras
from mslite_train.compiler.frontends.keras.activations import ACTIVATIONS
from mslite_train.compiler.frontends.ms import rules as ms
from mslite_train.compiler.frontends.onnx import fused
from mslite_train.compiler.frontends.onnx import importer as onnx
from mslite_train.compiler.frontends.tflite import importer as tflite

NOTE = "<!-- Written by docs/generate.py. Change the code, and run that. -->"
FIRST = ("make_trainable", "TrainModel", "convert", "Model", "Adam", "SGD", "LoRA", "EarlyStopping", "History")


class Shown(str):
    """Text that a signature prints without quotes."""

    __repr__ = str.__str__


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def signature(function):
    def plain(parameter):
        default = parameter.default
        if isinstance(default, enum.Enum):
            default = Shown(default.name)
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(p) for p in parameters if p.name != "self" and p.name[0] != "_"]))


def entry(level, name, thing):
    """Yield a heading, the signature and the docstring, and then a class's members."""
    yield f"{'#' * level} {name}"
    if callable(thing) and thing not in (mt.NodeCall, mt.History, mt.data.Dataset):
        yield f"`{name}{signature(thing)}`"
    yield inspect.getdoc(thing)
    for member, value in inspect.getmembers(thing) if inspect.isclass(thing) else ():
        if member[0] != "_" and (inspect.isfunction(value) or isinstance(value, property)):
            yield from entry(level + 1, f"{name}.{member}", value)


def api():
    yield "# Python API"
    yield (
        "Public are these names of `import mslite_train as mt`, [`mt.layers`](layers.md), [`mt.capi`](capi.md) and "
        "[`mslite_train.federated`](federated.md). A program that uses only those keeps working in later releases. "
        "[Models](models.md) and [Training](training.md) have the details."
    )
    things = {name: getattr(mt, name) for name in (*FIRST, *mt.__all__) if name not in ("capi", "layers")}
    errors = {name: kind for name, kind in things.items() if inspect.isclass(kind) and issubclass(kind, Exception)}
    for name, thing in things.items():
        if inspect.ismodule(thing):
            for inner in (inner for inner in thing.__all__ if inner != "Schedule"):
                yield from entry(2, f"{name}.{inner}", getattr(thing, inner))
        elif name not in errors:
            yield from entry(2, name, thing)
    yield "## Errors"
    yield "Missing files and failed writes raise `OSError`."
    rows = (
        [f"`{name}`", ", ".join(f"`{base.__name__}`" for base in kind.__bases__), kind.__doc__]
        for name, kind in errors.items()
    )
    yield table(["Exception", "Is a", "When"], rows)


LAYERS_INTRODUCTION = """\
`mt.layers` defines a net without another framework. Its layers have Keras's names, arguments, layouts and initial
weights' distributions, so [Keras's manual](https://keras.io/api/layers/) describes them.
Images are (height, width, channels).

```python
import mslite_train as mt
from mslite_train import layers as L

layers = [
    L.Input((32, 32, 3)),
    L.RandomRotation(0.05),
    L.Rescaling(1 / 255),
    L.Conv2D(16, 3, activation="relu"),
    L.GlobalAveragePooling2D(),
    L.Dense(4),
]
net = L.Sequential(layers, seed=0)
net.summary()
model = mt.TrainModel(mt.make_trainable(net))

window = L.Input((128, 3), name="window")  # A functional net, with a residual connection.
features = L.Conv1D(16, 5, activation="relu")(L.Normalization()(window))
features = features + L.Conv1D(16, 3, padding="same")(features)
net = L.Model(window, L.Dense(4, name="state")(L.GlobalMaxPooling1D()(features)), seed=0)
model = mt.TrainModel(mt.make_trainable(net))
```

- A net is a source for `make_trainable`, `convert` and `Model`, and [behaves as a Keras file](sources.md#keras).
  It only describes the model: `fit` and the trained weights belong to the `TrainModel`.
- Nothing needs an extra but an export to `.keras`, which Keras opens with the same predictions.
- A wrong argument raises `InputError` where the layer is made, and a wrong shape where it is called or added.
- Layers without a `name` are called `dense`, `dense_1` and so on, counted within the net. Weights are `dense/kernel`.
- Tensors have a `shape`, and take `+`, `-`, `*`, `/`, `**` and indices such as `x[:, -1]`.
- A net can be a layer of another. To share weights, call a layer or a net twice within one `Model`.
- The `seed` of a net fixes its first weights. Random layers draw from the `seed` of `TrainModel` or `fit`, and
  their own only goes into a `.keras` export."""


def layers():
    def shown(parameter):
        return parameter.name if parameter.default is parameter.empty else f"{parameter.name}={parameter.default!r}"

    def names(table):
        return ", ".join(f"`{name}`" for name in table)

    yield "# Layers"
    yield LAYERS_INTRODUCTION
    yield from entry(2, "layers.Input", mt.layers.Input)
    for name in ("Sequential", "Model"):
        net = getattr(mt.layers, name)
        yield from (f"## layers.{name}", f"`layers.{name}{signature(net)}`", inspect.getdoc(net))
        for method in filter(lambda method: hasattr(net, method), ("add", "summary")):
            yield from entry(3, f"layers.{name}.{method}", getattr(net, method))
    yield "## The layers"
    yield "Each also takes `name`, `trainable`, and as the first of a Sequential `input_shape`."
    rows = []
    for name in mt.layers.KINDS:
        kind = getattr(mt.layers, name)
        parameters = [inspect.signature(kind).parameters[argument] for argument in kind.arguments]
        plain = [shown(p) for p in parameters if not p.name.endswith(("_regularizer", "_constraint"))]
        rows.append([f"`layers.{name}`", names(plain), vars(kind)["__doc__"] or ""])
    yield table(["Layer", "Arguments", "Notes"], rows)
    yield "## Values of arguments"
    rows = [
        ["`activation`", names(sorted(ACTIVATIONS))],
        ["`*_initializer`", f"{names(INITIALIZERS)}, or a number for all entries"],
        ["`*_regularizer`, for each weight, and `activity_regularizer`", "`l1`, `l2`, or one of the following"],
        ["`*_constraint`, for each weight", names(CONSTRAINTS)],
    ]
    yield table(["Argument", "Values"], rows)
    for name in ("L1", "L2", "L1L2"):
        yield from entry(3, f"layers.{name}", getattr(mt.layers, name))


def command_line():
    def usage(action):
        flags = ", ".join(action.option_strings)
        if action.nargs == 0:
            return f"`{flags}`"
        value = action.metavar or "|".join(action.choices or [action.dest.upper()])
        if action.nargs in ("+", "*"):
            value += "..."
        return f"`{flags} {value}`" if flags else f"`{value}`"

    yield "# Commands"
    yield "`python -m mslite_train` is the same as `mslite-train`. [Data files](data-files.md) says what `DATA` may be."
    (commands,) = (action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction))
    first_command = {}  # An option that several commands share is described under the first.
    for name, parser in commands.choices.items():
        rows = [(usage(action), action.help or "") for action in parser._actions if action.dest != "help"]
        new_rows = [row for row in rows if first_command.setdefault(row, name) == name or not row[0].startswith("`-")]
        yield f"## {name}"
        yield parser.description
        yield table(["Argument", "Meaning"], new_rows) if new_rows else ""
        if shared := [row[0].strip("`").split()[0].rstrip(",") for row in rows if row not in new_rows]:
            yield f"Also, as above: `{'` `'.join(shared)}`."


def operators():
    def names(*tables):
        return " ".join(sorted(f"`{name.removeprefix('custom ')}`" for rules in tables for name in rules))

    yield "# Operators"
    yield (
        "Everything here converts and trains, and anything else is refused by name. "
        "[Sources](sources.md#operators) has the limits of single operators."
    )
    kinds = {
        "ONNX": [onnx.RULES],
        "ONNX Runtime's own": [fused.RULES],
        "Keras layers": [keras.RULES],
        "TFLite": [tflite.RULES, tflite.CONTROL, ["DENSIFY"]],
        "MindIR and .ms": [ms.RULES],
    }
    for title, tables in kinds.items():
        yield f"## {title}"
        yield names(*tables)


def pages():
    makers = {"api.md": api, "layers.md": layers, "cli.md": command_line, "operators.md": operators}
    folder = Path(__file__).with_name("reference")
    return {folder / name: "\n\n".join([NOTE, *filter(None, make())]) + "\n" for name, make in makers.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
