"""What the manual shows has to keep working, and nothing else does. After adding to it: python tests/test_public_api.py

`public_api.txt` pins each name and signature. The reference pages decide which names belong in it.
"""

import argparse
import dataclasses
import enum
import inspect
import re

from support import TESTS

import mslite_train as mt
from mslite_train import cli

PINNED = TESTS / "public_api.txt"
REFERENCE = TESTS.parent / "docs" / "reference"
API_PAGE = (REFERENCE / "api.md").read_text() + (REFERENCE / "layers.md").read_text()
CAPI_PAGE = (REFERENCE / "capi.md").read_text()
# What capi.md calls an object of each class.
CAPI_VARIABLES = {
    "Model": "model",
    "Context": "context",
    "DeviceInfo": "device",
    "TrainConfig": "config",
    "Tensor": "tensor",
}


def is_shown(name):
    """Whether the manual shows that dotted name, such as mt.Model.predict or mt.capi.Tensor.read."""
    if not name.startswith("mt.capi."):
        short_name = re.escape(name.removeprefix("mt."))
        return bool(re.search(rf"^(#+ {short_name}$|\| `{short_name}`)", API_PAGE, re.MULTILINE))
    short_name = name.removeprefix("mt.capi.")
    kind, _, member = short_name.partition(".")
    if not member:
        return bool(re.search(rf"`{kind}\b", CAPI_PAGE))
    if kind not in CAPI_VARIABLES:
        return is_shown(f"mt.{short_name}")
    return member == "closed" or bool(re.search(rf"`{CAPI_VARIABLES[kind]}\.{member}\b", CAPI_PAGE))


def is_shown_parameter(name, parameter):
    """The page of the C API is written by hand, and leaves out the options that serve the package itself."""
    is_capi_option = name.startswith("mt.capi.") and parameter.kind is parameter.KEYWORD_ONLY
    return not is_capi_option or f"{parameter.name}=" in CAPI_PAGE


def signature(name, function):
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self" or parameter.name.startswith("_") or not is_shown_parameter(name, parameter):
            continue
        # Python versions print enumerations differently.
        default = parameter.default.name if isinstance(parameter.default, enum.Enum) else parameter.default
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return f"{name}{inspect.Signature(parameters)}"


def class_lines(name, kind):
    if issubclass(kind, enum.Enum):
        yield f"{name}: {', '.join(f'{member.name}={member.value}' for member in kind)}"
        return
    if issubclass(kind, Exception):
        yield f"{name}({', '.join(base.__name__ for base in kind.__bases__)})"
        return
    our_bases = [base for base in kind.__mro__ if base.__module__.startswith("mslite_train")]
    has_constructor = dataclasses.is_dataclass(kind) or any("__init__" in vars(base) for base in our_bases)
    yield signature(name, kind) if has_constructor and kind is not mt.NodeCall else name
    for member in sorted({member for base in our_bases for member in vars(base)}):
        if member.startswith("_") or not is_shown(f"{name}.{member}"):
            continue
        value = getattr(kind, member)
        if isinstance(value, property):
            yield f"{name}.{member} (settable)" if value.fset else f"{name}.{member}"
        elif inspect.isroutine(value):
            yield signature(f"{name}.{member}", value)


def lines(module, prefix):
    for short_name in sorted(module.__all__):
        name, value = f"{prefix}.{short_name}", getattr(module, short_name)
        if inspect.ismodule(value):
            yield from lines(value, name)
        elif not is_shown(name):
            continue
        elif inspect.isclass(value):
            yield from class_lines(name, value)
        else:
            yield signature(name, value) if inspect.isfunction(value) else name


def command_lines():
    (commands,) = (action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in sorted(commands.choices.items()):
        yield f"mslite-train {name}: " + " ".join(
            "/".join(action.option_strings) or action.dest for action in parser._actions
        )


def surface():
    return [*lines(mt, "mt"), *command_lines()]


def test_names_and_signatures_are_the_pinned_ones():
    assert surface() == PINNED.read_text().splitlines()


def test_everything_that_the_manual_shows_is_pinned():
    pinned = set(re.findall(r"^mt\.[\w.]+", PINNED.read_text(), re.MULTILINE))
    shown = {f"mt.{heading}" for heading in re.findall(r"^##+ (\S+)$", API_PAGE, re.MULTILINE) if heading != "Errors"}
    for kind, variable in CAPI_VARIABLES.items():
        shown |= {f"mt.capi.{kind}.{member}" for member in re.findall(rf"`{variable}\.(\w+)", CAPI_PAGE)}
    assert shown - pinned == set()


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
