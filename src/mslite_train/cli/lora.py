"""`mslite-train lora`: trains a language model's adapters on a file of chats, and writes them or the merged model."""

from __future__ import annotations

import argparse
import math
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from mslite_train.arguments import check_integer
from mslite_train.cli import common, fit_options
from mslite_train.cli.signals import SignalStopper
from mslite_train.errors import InputError

if TYPE_CHECKING:
    from mslite_train.cli.lora_outputs import LoraOutputs
    from mslite_train.language.base_model import BaseModel
    from mslite_train.language.model import LanguageModel
    from mslite_train.language.tokenizer import Tokens
    from mslite_train.training.progress import Verbosity

# By default a run shows about _SAMPLES_SEEN samples, in at most _USUAL_EPOCHS unless that gives fewer than _MIN_STEPS.
_SAMPLES_SEEN = 1000
_USUAL_EPOCHS = 8
_MIN_STEPS = 100
_WARMUP_SHARE = 0.05


def register(commands: common.Commands) -> None:
    parser = common.add_command(commands, "lora", _lora)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder with config.json and safetensors")
    add("data", nargs="?", metavar="DATA", help="JSON Lines of messages, of prompts and completions, or of text")
    add(
        "--export", action="append", default=[], metavar="PATH",
        help="write the merged model: a .gguf file, or else a Hugging Face folder. It may be repeated",
    )  # fmt: skip
    add(
        "--adapter", action="append", default=[], metavar="PATH",
        help="write the adapter: a .gguf file, or else peft's folder. It may be repeated. "
        "Unless one is a folder, a new folder called adapter is written too",
    )  # fmt: skip
    add("--prompt", action="append", default=[], metavar="TEXT", help="print the answer to this. It may be repeated")
    add("--max-new-tokens", type=int, default=64, metavar="N", help="the most tokens of an answer (default: 64)")
    add("--validation", metavar="DATA", help="measure the loss and the perplexity on this file after each epoch")
    add("--load-adapter", metavar="FOLDER", help="start from this adapter, which has the same rank, alpha and layers")
    add(
        "--epochs", type=int, metavar="N",
        help=f"the total number of epochs (default: {_USUAL_EPOCHS} for a few dozen samples, down to 1 for a "
        "thousand, and 0 without DATA)",
    )  # fmt: skip
    add("--learning-rate", "--lr", type=float, metavar="RATE", help="Adam's highest learning rate (default: 0.001)")
    add(
        "--cosine", action=argparse.BooleanOptionalAction, default=None,
        help="warm the learning rate up, and lower it to zero along a cosine (default: yes)",
    )  # fmt: skip
    add(
        "--clip-norm", type=float, default=1.0, metavar="NORM",
        help="limit the norm of all gradients together, or 0 for no limit (default: 1)",
    )  # fmt: skip
    add("--max-length", type=int, metavar="N", help="the most tokens of a sample (default: 256)")
    add("--batch-size", type=int, default=1, metavar="N", help="the samples of a step (default: 1)")
    add("--accumulate", type=int, metavar="STEPS", help="accumulate the gradients of this many steps for each update")
    add("--lora", action="append", metavar="PATTERN", help="adapt the layers whose names match (default: all-linear)")
    add("--lora-rank", type=int, metavar="N", help="the rank of the adapters (default: 8)")
    add("--lora-alpha", type=float, metavar="X", help="scale the adapters' output by X / rank (default: 16)")
    add("--no-quantize-frozen", action="store_true", help="train on the base in float32, and not in int8")
    add("--seed", type=int, default=0, metavar="N", help="the seed for the samples' order (default: 0)")
    add("--no-shuffle", action="store_true", help="take the samples from the shortest to the longest")
    fit_options.add_checkpoint_arguments(parser)
    common.add_threads_argument(parser)
    common.add_memory_argument(parser)
    add("-q", "--quiet", action="store_true", help="show no progress")


def _lora(options: argparse.Namespace) -> None:
    """Teach a language model from a file of chats, with LoRA, and write it for llama.cpp or transformers."""
    from mslite_train.language.base_model import find_model
    from mslite_train.language.model import DEFAULT_MAX_LENGTH
    from mslite_train.language.tokenizer import Tokenizer
    from mslite_train.training.progress import format_logs

    _check_flags(options)
    base = find_model(options.model)  # This names a missing extra, which the next import needs.
    from mslite_train.cli.lora_outputs import LoraOutputs

    outputs = LoraOutputs(options, base)
    outputs.check()
    if options.max_length is None:
        options.max_length = DEFAULT_MAX_LENGTH
    # Whatever is wrong with the texts shows now, before the training file takes its time.
    tokenizer = Tokenizer(base.folder, check_integer("--max-length", options.max_length, 2))
    training = tokenizer.encode_samples(options.data) if options.data else None
    validation = tokenizer.encode_samples(options.validation) if options.validation else None
    for prompt in options.prompt:
        tokenizer.encode_prompt(prompt)

    with _open_model(options, base) as model:
        if options.load_adapter:
            model.load_adapter(options.load_adapter)
        if training and options.epochs != 0:
            scores = _train_and_write(options, model, training, validation, outputs)
        else:
            outputs.write(model, is_trained=False)
            scores = model.evaluate(validation, verbose=0 if options.quiet else "auto") if validation else {}
        if scores:
            print(format_logs(scores))
        for prompt in options.prompt:
            print(f"> {prompt}\n{model.generate(prompt, max_new_tokens=options.max_new_tokens)}", flush=True)


def _check_flags(options: argparse.Namespace) -> None:
    fit_options.check_checkpoint_flags(options)
    check_integer("--max-new-tokens", options.max_new_tokens, 1)
    if options.epochs is not None:
        check_integer("--epochs", options.epochs, 0)
    has_other_task = options.export or options.adapter or options.prompt or options.validation
    training_settings = options.learning_rate, options.cosine, options.accumulate
    means_to_train = options.epochs or options.no_shuffle or any(value is not None for value in training_settings)
    if not options.data and (means_to_train or not has_other_task):
        raise InputError("There is nothing to train on. Pass DATA, a file of chats.")
    if options.checkpoint and (not options.data or options.epochs == 0):
        raise InputError("--checkpoint is read only by its own run. Repeat that run's DATA and flags.")


def _open_model(options: argparse.Namespace, base: BaseModel) -> LanguageModel:
    from mslite_train.compiler.optimizers import Adam
    from mslite_train.language.model import DEFAULT_LORA, LanguageModel

    lora_settings = common.drop_unset(rank=options.lora_rank, alpha=options.lora_alpha, targets=options.lora)
    return LanguageModel(
        base,
        lora=replace(DEFAULT_LORA, **lora_settings),
        optimizer=None if options.learning_rate is None else Adam(options.learning_rate),
        quantize_frozen=not options.no_quantize_frozen,
        max_length=options.max_length,
        batch_size=options.batch_size,
        clip_norm=options.clip_norm or None,
        threads=options.threads,
        memory_mb=options.memory_mb,
    )


def _train_and_write(
    options: argparse.Namespace, model: LanguageModel, training: Tokens, validation: Tokens | None, outputs: LoraOutputs
) -> dict[str, float]:
    """Return the last epoch's losses and perplexities. However the run ends, what it has learned is saved."""
    from mslite_train.cli.fit_defaults import schedule_of
    from mslite_train.language.model import DEFAULT_LEARNING_RATE
    from mslite_train.training.callbacks import Observer

    steps_per_epoch = math.ceil(len(training) / options.batch_size)
    epochs = options.epochs or _default_epochs(len(training), math.ceil(steps_per_epoch / (options.accumulate or 1)))
    schedule = None
    if options.cosine is not False and options.learning_rate != 0:  # Without a schedule, fit refuses a rate of 0.
        steps = epochs * steps_per_epoch
        peak_rate = options.learning_rate or DEFAULT_LEARNING_RATE
        schedule = schedule_of(peak_rate, steps, math.ceil(steps * _WARMUP_SHARE), decays=True)

    stopper = SignalStopper()
    with stopper.defer_signals():
        try:
            history = model.fit(
                training,
                epochs=epochs,
                validation_data=validation,
                shuffle=not options.no_shuffle,
                seed=options.seed,
                schedule=schedule,
                accumulate=options.accumulate,
                callbacks=[Observer(stopper)],
                checkpoint=options.checkpoint,
                checkpoint_every=options.checkpoint_every,
                resume=fit_options.RESUME_ARGUMENTS[options.resume],  # type: ignore[arg-type]
                verbose=0 if options.quiet else _verbosity(),
            )
        except BaseException:
            if stopper.has_trained:
                outputs.save_in_new_folder(model, "unfinished-adapter")
            raise
        if not stopper.has_stopped:
            outputs.write(model, is_trained=True)
        elif not options.checkpoint:
            outputs.save_in_new_folder(model, "unfinished-adapter")
    return {name: values[-1] for name, values in history.items() if name.endswith(("loss", "perplexity"))}


def _default_epochs(sample_count: int, updates_per_epoch: int) -> int:
    epochs = min(round(_SAMPLES_SEEN / sample_count), _USUAL_EPOCHS)
    return max(epochs, math.ceil(_MIN_STEPS / updates_per_epoch), 1)


def _verbosity() -> Verbosity:
    """Return a bar for a terminal, and a line an epoch for a log."""
    return "auto" if sys.stderr is None or sys.stderr.isatty() else 2
