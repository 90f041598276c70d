"""The loss and optimizer flags of `prepare` and `fit`, and the arguments of `make_trainable` that they stand for.

A loss's options and an optimizer are dataclasses, and a flag applies to those that have its field.
"""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from mslite_train.cli.common import NO_OUTPUT, drop_unset, flag_of, parse_named_number, parse_per_output
from mslite_train.compiler.optimizers import SGD, Adam, LearningRateOverride, Optimizer
from mslite_train.errors import InputError

_OPTIMIZERS = {"adam": Adam, "sgd": SGD}
# These map a flag, by its attribute in the parsed options, to the dataclass field that it sets.
_OPTIMIZER_FLAGS = {name: name for name in ("momentum", "nesterov", "weight_decay", "decoupled", "betas", "eps")}
_LOSS_FLAGS = {
    "class_axis": "axis",
    "loss_class_weight": "weight",
    **{name: name for name in ("ignore_index", "label_smoothing", "pos_weight", "delta", "gamma", "alpha")},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(loss_class_weight=None)
    add = parser.add_argument_group("loss").add_argument
    add(
        "--loss", action="append", metavar="[OUTPUT=]NAME",
        help="the loss: cross_entropy, binary_cross_entropy, focal, mse, l1, huber or anomaly_score. "
        "Repeat it for each output "
        "(default: what a Keras file was compiled with, or else cross_entropy)",
    )  # fmt: skip
    add("--loss-weight", action="append", metavar="OUTPUT=WEIGHT", help="the weight of one output's loss (default: 1)")
    add(
        "--class-axis", type=int, metavar="AXIS",
        help="for cross_entropy: the output's class axis, if it cannot be inferred from the graph",
    )  # fmt: skip
    add("--ignore-index", type=int, metavar="LABEL", help="for cross_entropy: a label that is skipped (default: -100)")
    add(
        "--label-smoothing", type=float, metavar="SHARE",
        help="for cross_entropy: the share of each label that is spread evenly over all classes",
    )  # fmt: skip
    add(
        "--pos-weight", type=float, nargs="+", metavar="WEIGHT",
        help="for binary_cross_entropy: the weight of positive labels",
    )  # fmt: skip
    add("--delta", type=float, help="for huber: the error at which the loss turns linear (default: 1)")
    add("--gamma", type=float, help="for focal: the exponent that lowers the weight of easy samples (default: 2)")
    add("--alpha", type=float, help="for focal: the weight of positive labels (default: 0.25)")

    add = parser.add_argument_group("optimizer").add_argument
    add(
        "--optimizer", choices=_OPTIMIZERS,
        help="the optimizer (default: adam. A Keras file keeps the one that it was compiled with, "
        "unless an optimizer flag other than --lr or --clip-norm is given)",
    )  # fmt: skip
    add(
        "--learning-rate", "--lr", type=float, metavar="RATE",
        help="the learning rate (default: the model's or the checkpoint's, or else 0.001 for adam and 0.01 for sgd)",
    )  # fmt: skip
    add(
        "--group", action="append", metavar="PATTERN=[OPTIMIZER:]RATE",
        help="another learning rate or optimizer for the parameters that match, such as 'head.*=0.01'. "
        "The first match wins",
    )  # fmt: skip
    add("--momentum", type=float, help="for sgd: the momentum")
    add("--nesterov", action="store_true", default=None, help="for sgd: use Nesterov momentum")
    add(
        "--betas", type=float, nargs=2, metavar="BETA",
        help="for adam: the decay rates of the two moments (default: 0.9 0.999)",
    )  # fmt: skip
    add("--eps", type=float, help="for adam: the term that is added to the denominator (default: 1e-8)")
    add("--weight-decay", type=float, metavar="DECAY", help="the weight decay (default: 0)")
    add("--decoupled", action="store_true", default=None, help="for adam: decay weights as AdamW does")
    add("--clip-norm", type=float, metavar="NORM", help="limit the norm of all gradients together")


def _set_flags(options: argparse.Namespace, flags: Mapping[str, str]) -> list[str]:
    return [flag for flag in flags if getattr(options, flag) is not None]


def _settings_for(dataclass_type: Any, options: argparse.Namespace, flags: Mapping[str, str]) -> dict[str, Any]:
    """Return the keyword arguments for a dataclass, from the flags that are set and that it has a field for."""
    field_names = {field.name for field in fields(dataclass_type)}
    return {flags[flag]: getattr(options, flag) for flag in _set_flags(options, flags) if flags[flag] in field_names}


def _check_flags_apply(
    options: argparse.Namespace, flags: Mapping[str, str], chosen_types: Mapping[str, Any], choice_flag: str
) -> None:
    """Refuse a flag that none of the chosen losses or optimizers takes. A loss without options has None as its type."""
    field_names: set[str] = set()
    for dataclass_type in chosen_types.values():
        if dataclass_type:
            field_names.update(field.name for field in fields(dataclass_type))
    for flag in _set_flags(options, flags):
        if flags[flag] not in field_names:
            choices = " or ".join(chosen_types)
            flag_name = flag_of(flag.removeprefix("loss_"))
            raise InputError(f"{flag_name} does not apply to {choices}. Choose another {choice_flag}.")


def loss_argument(options: argparse.Namespace) -> Any:
    """Return one loss, a dict of losses by output, or None to leave the choice to `make_trainable`."""
    from mslite_train.compiler.losses import LOSS_KINDS, OPTION_CLASSES

    if not options.loss and not _set_flags(options, _LOSS_FLAGS):
        return None
    loss_names = parse_per_output("--loss", options.loss or ["cross_entropy"])
    for name in loss_names.values():
        if name not in LOSS_KINDS:
            raise InputError(f"--loss must be one of {', '.join(LOSS_KINDS)}. Got {name!r}.")
    _check_flags_apply(options, _LOSS_FLAGS, {name: OPTION_CLASSES.get(name) for name in loss_names.values()}, "--loss")
    losses: dict[str, Any] = {}
    for output, name in loss_names.items():
        loss_type = OPTION_CLASSES.get(name)
        losses[output] = loss_type(**_settings_for(loss_type, options, _LOSS_FLAGS)) if loss_type else name
    return losses.get(NO_OUTPUT, losses)


def loss_weights_argument(options: argparse.Namespace) -> dict[str, float] | None:
    if not options.loss_weight:
        return None
    return dict(parse_named_number("--loss-weight", text, "box=5") for text in options.loss_weight)


class _Group(NamedTuple):
    """How the parameters that match one pattern are trained."""

    optimizer: str
    learning_rate: float | None


def _parse_groups(texts: Sequence[str], default_optimizer: str) -> dict[str, _Group]:
    """Parse the values of --group, which are PATTERN=[OPTIMIZER:]RATE. The first group for a pattern wins."""
    groups: dict[str, _Group] = {}
    for text in texts:
        pattern, _, value = text.rpartition("=")
        named_optimizer, _, rate_text = value.rpartition(":")
        optimizer = named_optimizer or default_optimizer
        if not pattern or optimizer not in _OPTIMIZERS:
            raise InputError(
                f"--group takes a pattern and a learning rate, such as 'fc.*=0.01' or 'fc.*=sgd:0.1'. Got {text!r}."
            )
        _, learning_rate = parse_named_number("--group", f"{pattern}={rate_text}", "'fc.*=0.01'")
        groups.setdefault(pattern, _Group(optimizer, learning_rate))
    return groups


def optimizer_argument(options: argparse.Namespace) -> dict[str, Optimizer] | LearningRateOverride | None:
    """Return an optimizer for each pattern. If no flag but --lr is set, the result keeps the source's optimizer."""
    if not (options.optimizer or options.group or _set_flags(options, _OPTIMIZER_FLAGS)):
        return None if options.learning_rate is None else LearningRateOverride(options.learning_rate)
    default_optimizer = options.optimizer or "adam"
    groups = _parse_groups(options.group or (), default_optimizer)
    groups.setdefault("*", _Group(default_optimizer, options.learning_rate))
    chosen_types = {group.optimizer: _OPTIMIZERS[group.optimizer] for group in groups.values()}
    _check_flags_apply(options, _OPTIMIZER_FLAGS, chosen_types, "--optimizer")
    optimizers = {}
    for pattern, group in groups.items():
        optimizer_type = _OPTIMIZERS[group.optimizer]
        settings = _settings_for(optimizer_type, options, _OPTIMIZER_FLAGS)
        optimizers[pattern] = optimizer_type(**drop_unset(learning_rate=group.learning_rate), **settings)
    return optimizers
