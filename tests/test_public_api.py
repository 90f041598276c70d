"""Released names and signatures have to keep working. After adding to them: python tests/test_public_api.py"""

import argparse
import dataclasses
import enum
import inspect

from support import TESTS

import mslite_train as mt
from mslite_train import cli

PINNED = TESTS / "public_api.txt"


def signature(function):
    parameters = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self" and p.name[0] != "_"
    ]
    # Python versions print enumerations differently.
    return str(
        inspect.Signature(
            [p.replace(default=p.default.name) if isinstance(p.default, enum.Enum) else p for p in parameters]
        )
    )


def class_lines(name, kind):
    if issubclass(kind, enum.Enum):
        yield f"{name}: {', '.join(f'{member.name}={member.value}' for member in kind)}"
    elif issubclass(kind, Exception):
        yield f"{name}({', '.join(base.__name__ for base in kind.__bases__)})"
    else:
        own = [base for base in kind.__mro__ if base.__module__.startswith("mslite_train")]
        made_by_users = dataclasses.is_dataclass(kind) or (
            any("__init__" in vars(base) for base in own) and kind is not mt.NodeCall
        )
        yield name + (signature(kind) if made_by_users else "")
        for member in sorted({member for base in own for member in vars(base) if member[0] != "_"}):
            if isinstance(value := getattr(kind, member), property):
                yield f"{name}.{member}" + " (settable)" * bool(value.fset)
            elif inspect.isroutine(value):
                yield f"{name}.{member}{signature(value)}"


def lines(module, prefix):
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from lines(value, f"{prefix}.{name}")
        elif inspect.isclass(value):
            yield from class_lines(f"{prefix}.{name}", value)
        else:
            yield f"{prefix}.{name}" + (signature(value) if inspect.isfunction(value) else "")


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


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
