"""The flags of `mslite-train prepare` for the loss and the optimizer, as arguments of `make_trainable`."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from mslite_train.cli.common import given, named_number
from mslite_train.compiler.optimizers import SGD, Adam, AtRate, Optimizer
from mslite_train.errors import InputError

_OPTIMIZERS = {"adam": Adam, "sgd": SGD}
# Each flag, and the field that it sets.
_OF_OPTIMIZERS = {name: name for name in ("momentum", "nesterov", "weight_decay", "decoupled", "betas", "eps")}
_OF_LOSSES = {
    "class_axis": "axis",
    "class_weight": "weight",
    **{name: name for name in ("ignore_index", "label_smoothing", "pos_weight", "delta", "gamma", "alpha")},
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("loss").add_argument
    add(
        "--loss", action="append", metavar="[OUTPUT=]NAME",
        help="cross_entropy, binary_cross_entropy, focal, mse, l1 or huber. Repeat it for each output "
        "(default: what a Keras file was compiled with, else cross_entropy)",
    )  # fmt: skip
    add("--loss-weight", action="append", metavar="OUTPUT=WEIGHT", help="of one output's loss (default: 1)")
    add("--class-axis", type=int, metavar="AXIS", help="of the output, if the graph does not tell")
    add("--ignore-index", type=int, metavar="LABEL", help="for cross_entropy (default: -100)")
    add("--label-smoothing", type=float, metavar="SHARE", help="for cross_entropy")
    add("--class-weight", type=float, nargs="+", metavar="WEIGHT", help="for cross_entropy: one for each class")
    add("--pos-weight", type=float, nargs="+", metavar="WEIGHT", help="for binary_cross_entropy")
    add("--delta", type=float, help="for huber (default: 1)")
    add("--gamma", type=float, help="for focal (default: 2)")
    add("--alpha", type=float, help="for focal (default: 0.25)")
    add = parser.add_argument_group("optimizer").add_argument
    add(
        "--optimizer", choices=_OPTIMIZERS,
        help="default: adam, or what a Keras file was compiled with if only --lr or --clip-norm is set",
    )  # fmt: skip
    add(
        "--learning-rate",
        "--lr",
        type=float,
        metavar="RATE",
        help="default: a compiled optimizer's, else 0.001, or 0.01 for sgd",
    )
    add(
        "--group", action="append", metavar="PATTERN=[OPTIMIZER:]RATE",
        help="another rate or optimizer for some parameters, such as 'head.*=0.01'. The first match wins",
    )  # fmt: skip
    add("--momentum", type=float, help="for sgd")
    add("--nesterov", action="store_true", default=None, help="for sgd")
    add("--betas", type=float, nargs=2, metavar="BETA", help="for adam (default: 0.9 0.999)")
    add("--eps", type=float, help="for adam (default: 1e-8)")
    add("--weight-decay", type=float, metavar="DECAY", help="default: 0")
    add("--decoupled", action="store_true", default=None, help="for adam: decay weights as AdamW does")
    add("--clip-norm", type=float, metavar="NORM", help="limit the norm of all gradients together")


def _settings(options: argparse.Namespace, flags: Mapping[str, str], kind: Any) -> dict[str, Any]:
    own = {field.name for field in fields(kind)} if kind else ()
    return given(**{name: getattr(options, flag) for flag, name in flags.items() if name in own})


def _check_all_apply(
    options: argparse.Namespace, flags: Mapping[str, str], kinds: Mapping[str, Any], choice: str
) -> None:
    used = {name for kind in kinds.values() for name in _settings(options, flags, kind)}
    for flag in (flag for flag, name in flags.items() if getattr(options, flag) is not None and name not in used):
        raise InputError(f"--{flag.replace('_', '-')} does not apply to {' or '.join(kinds)}. Choose another {choice}.")


def _by_output(flag: str, texts: Iterable[str]) -> dict[str, str]:
    """The key is empty for a value that names no output."""
    found = {name: value for name, _, value in (text.rpartition("=") for text in texts)}
    if "" in found and len(found) > 1:
        raise InputError(f"Each {flag} must name its output, as in {flag} OUTPUT={found['']}.")
    return found


def loss_of(options: argparse.Namespace) -> Any:
    from mslite_train.compiler.losses import KINDS, OPTIONS

    if not options.loss and all(getattr(options, flag) is None for flag in _OF_LOSSES):
        return None
    names = _by_output("--loss", options.loss or ["cross_entropy"])
    for name in (name for name in names.values() if name not in KINDS):
        raise InputError(f"--loss must be one of {', '.join(KINDS)}. Got {name!r}.")
    _check_all_apply(options, _OF_LOSSES, {name: OPTIONS.get(name) for name in names.values()}, "--loss")
    losses = {
        output: OPTIONS[name](**_settings(options, _OF_LOSSES, OPTIONS[name])) if name in OPTIONS else name
        for output, name in names.items()
    }
    return losses.get("", losses)


def loss_weights_of(options: argparse.Namespace) -> dict[str, float] | None:
    return dict(named_number("--loss-weight", text, "box=5") for text in options.loss_weight or ()) or None


def classes_of(options: argparse.Namespace) -> int | dict[str, int] | None:
    texts = _by_output("--num-classes", options.num_classes or ())
    try:
        counts = {output: int(text) for output, text in texts.items()}
    except ValueError:
        raise InputError(f"--num-classes takes a whole number, got {', '.join(texts.values())}.") from None
    return counts.get("", counts or None)


def _groups(texts: Sequence[str], default: str) -> dict[str, tuple[str, float | None]]:
    groups: dict[str, tuple[str, float | None]] = {}
    for text in texts:
        pattern, _, value = text.rpartition("=")
        kind, _, rate = value.rpartition(":")
        if not pattern or (kind or default) not in _OPTIMIZERS:
            raise InputError(
                f"--group takes a pattern and a rate, such as 'fc.*=0.01' or 'fc.*=sgd:0.1'. Got {text!r}."
            )
        groups.setdefault(pattern, (kind or default, named_number("--group", f"{pattern}={rate}", "'fc.*=0.01'")[1]))
    return groups


def optimizer_of(options: argparse.Namespace) -> dict[str, Optimizer] | AtRate | None:
    """Without a flag that says otherwise, the source's own optimizer stays."""
    if not (options.optimizer or options.group) and all(getattr(options, flag) is None for flag in _OF_OPTIMIZERS):
        return None if options.learning_rate is None else AtRate(options.learning_rate)
    default = options.optimizer or "adam"
    groups = _groups(options.group or (), default)
    groups.setdefault("*", (default, options.learning_rate))
    _check_all_apply(options, _OF_OPTIMIZERS, {kind: _OPTIMIZERS[kind] for kind, _ in groups.values()}, "--optimizer")
    return {
        pattern: _OPTIMIZERS[kind](**given(learning_rate=rate), **_settings(options, _OF_OPTIMIZERS, _OPTIMIZERS[kind]))
        for pattern, (kind, rate) in groups.items()
    }
