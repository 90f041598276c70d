"""The flags of `mslite-train fit`: its own, and those that it shares with `evaluate`, `prepare` and `export`."""

from __future__ import annotations

import argparse

from mslite_train.cli import common, data_options, evaluate, export_options, prepare_options
from mslite_train.errors import InputError

# The `resume` argument of `TrainModel.fit` for each value of --resume.
RESUME_ARGUMENTS = {"continue": True, "weights": "weights", "never": False}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    evaluate.add_arguments(parser, model_help="a Keras, ONNX, TFLite, MindIR or .ms file, or auto for a small new net")
    common.add_memory_argument(parser)
    add = parser.add_argument
    add(
        "-o", "--output", metavar="FILE",
        help="save the trained model, which can be trained further (default: MODEL.trained.ms)",
    )  # fmt: skip
    add("--export", metavar="FILE", help="save the inference model as .ms, .onnx, .tflite, .c or .keras")
    add("--history", metavar="FILE", help="save each epoch's loss and metrics as .csv or .tsv")
    add(
        "--epochs", type=int, metavar="N",
        help="the total number of epochs, including those that a checkpoint has done "
        "(default: what suits the data for a source or auto, and else 1)",
    )  # fmt: skip
    add(
        "--validation", nargs="+", metavar="DATA",
        help="the validation data, of the same kinds as DATA (default: the val folder of DATA, if it has one)",
    )  # fmt: skip
    add(
        "--validation-split", type=float, metavar="SHARE",
        help="validate on this share of the samples (default: 0.2 for a source or auto without validation data)",
    )  # fmt: skip
    add(
        "--class-weight", nargs="+", metavar="CLASS=WEIGHT",
        help="the weights of some classes in the loss, or 'balanced' to make up for unequal class sizes",
    )  # fmt: skip
    add("--seed", type=int, metavar="N", help="the seed for the samples' order, and for a net of auto")
    add("--no-shuffle", action="store_true", help="keep the order of the samples")
    add(
        "--cosine", action=argparse.BooleanOptionalAction,
        help="lower the learning rate to zero over the epochs, along a cosine (default: for a source or auto)",
    )  # fmt: skip
    add("--warmup", type=int, metavar="STEPS", help="raise the learning rate gradually over this many steps")
    add("--accumulate", type=int, metavar="STEPS", help="accumulate the gradients of this many steps for each update")
    add(
        "--patience", type=int, metavar="EPOCHS",
        help="stop when the validation loss has not improved for this many epochs, and keep the best weights "
        "(default: a quarter of the epochs for a source, and half for auto)",
    )  # fmt: skip
    add("--monitor", metavar="METRIC", help="what --patience watches in place of the validation loss, such as val_f1")
    add(
        "--include-start", action="store_true",
        help="keep the model as it was, unless an epoch does better on the validation data",
    )  # fmt: skip
    add(
        "--replay", metavar="FILE",
        help="mix in the samples that this .npz file has kept of earlier runs, and keep some of DATA in it. "
        "A training model then adds new classes to its own",
    )  # fmt: skip
    add(
        "--replay-per-class", type=int, metavar="N",
        help="the most samples that --replay keeps of a class (default: as the file has it, or 20)",
    )  # fmt: skip
    add_checkpoint_arguments(parser)
    add("-q", "--quiet", action="store_true", help="show no progress bar")
    add(
        "--image-size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"),
        help="for auto: the size of the net's images (default: the data's, scaled down to about 64 by 64)",
    )  # fmt: skip
    add(
        "--calibration", nargs="+", metavar="DATA",
        help="typical inputs to quantize with (default for the export: some of the training samples)",
    )  # fmt: skip
    data_options.add_augment_arguments(parser)
    prepare_options.add_arguments(parser)
    export_options.add_arguments(parser, batch_size_flag="--export-batch-size")


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--checkpoint", metavar="FILE", help="save the run to this file as it goes, and resume it if the file exists")
    add("--checkpoint-every", type=int, metavar="STEPS", help="also save the checkpoint this often within an epoch")
    add(
        "--resume", choices=RESUME_ARGUMENTS, default="continue",
        help="if the checkpoint exists: continue its run (the default), start a new run from its weights, "
        "or never read it and start over",
    )  # fmt: skip


def check_checkpoint_flags(options: argparse.Namespace) -> None:
    if options.checkpoint is None and (options.checkpoint_every is not None or options.resume == "weights"):
        raise InputError("--checkpoint-every and --resume need a file. Pass --checkpoint too.")
