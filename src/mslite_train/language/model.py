"""`LanguageModel`, the public class that trains a Hugging Face model's adapters on text. `TrainModel` does the work."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.arguments import check_flag, check_integer
from mslite_train.compiler.lora import ALL_LINEAR, LoRA
from mslite_train.compiler.optimizers import SGD, Adam
from mslite_train.errors import DivergenceError, InputTypeError, ModelError
from mslite_train.language.base_model import BaseModel, find_model
from mslite_train.language.batches import Batches
from mslite_train.language.compiling import TrainingOptions
from mslite_train.language.step_memory import preferred_step_bytes
from mslite_train.language.tokenizer import Tokenizer, Tokens
from mslite_train.language.training_files import open_training_model
from mslite_train.system.calls import PublicCall
from mslite_train.system.files import PathLike

if TYPE_CHECKING:
    from mslite_train.training.history import History
    from mslite_train.training.plan import Resume
    from mslite_train.training.progress import Verbosity
    from mslite_train.training.schedules import Schedule

TextSamples: TypeAlias = "PathLike | Iterable[Mapping[str, object]] | Tokens"
DEFAULT_LORA = LoRA(rank=8, alpha=16)
DEFAULT_LEARNING_RATE = 1e-3
DEFAULT_MAX_LENGTH = 256
# `generate` pads its tokens to a multiple of this, since each new length has to be planned.
_GENERATION_STRIDE = 8


class LanguageModel:
    """A Llama, SmolLM2, Qwen2, Qwen3 or Gemma 3 with LoRA adapters, from its name on the Hugging Face hub or a folder.

    `lora` defaults to rank 8 and alpha 16, and without `targets` it adapts every linear layer but the head.
    `optimizer` defaults to `mt.Adam(1e-3)`. With `quantize_frozen` the base is int8 while it trains.
    A sample has at most `max_length` tokens, and a step `batch_size` samples. `clip_norm` is as in `make_trainable`,
    and `threads` and `memory_mb` as in `TrainModel`. Without `memory_mb`, a long step recomputes activations to stay
    small. A large `memory_mb` makes it faster.

    The training file is kept in ~/.cache/mslite-train, so that a second run starts at once.
    """

    def __init__(
        self,
        name_or_folder: PathLike | BaseModel,
        *,
        lora: LoRA | None = None,
        optimizer: Adam | SGD | None = None,
        quantize_frozen: bool = True,
        max_length: int = DEFAULT_MAX_LENGTH,
        batch_size: int = 1,
        clip_norm: float | None = None,
        threads: int | None = None,
        memory_mb: float | None = None,
    ) -> None:
        lora = DEFAULT_LORA if lora is None else lora
        optimizer = Adam(DEFAULT_LEARNING_RATE) if optimizer is None else optimizer
        if not isinstance(lora, LoRA):
            raise InputTypeError(f"lora must be an mt.LoRA, got {lora!r}.")
        if not isinstance(optimizer, Adam | SGD):
            raise InputTypeError(f"optimizer must be an mt.Adam(...) or an mt.SGD(...), got {optimizer!r}.")
        check_flag("quantize_frozen", quantize_frozen)
        options = TrainingOptions(
            lora=replace(lora, alpha=float(lora.alpha), targets=lora.targets or ALL_LINEAR),
            optimizer=replace(optimizer, learning_rate=DEFAULT_LEARNING_RATE),  # One file serves every learning rate.
            quantize_frozen=quantize_frozen,
            max_length=check_integer("max_length", max_length, 2),
            batch_size=check_integer("batch_size", batch_size, 1),
            clip_norm=clip_norm,
        )

        def open_file(path: Path) -> TrainModel:
            return TrainModel(path, threads=threads, memory_mb=memory_mb)

        with PublicCall():
            self._base = name_or_folder if isinstance(name_or_folder, BaseModel) else find_model(name_or_folder)
            self._tokenizer = Tokenizer(self._base.folder, options.max_length)
            self._model = open_training_model(self._base.folder, options, open_file)
            trainer_of(self._model).prefer_memory(preferred_step_bytes(self._base.contents.config, options))
        self._model.learning_rate = optimizer.learning_rate

    def __enter__(self) -> LanguageModel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the native memory now. Closing twice is fine."""
        self._model.close()

    def fit(
        self,
        samples: TextSamples,
        *,
        epochs: int = 1,
        validation_data: TextSamples | None = None,
        shuffle: bool = True,
        seed: int = 0,
        schedule: Schedule | float | None = None,
        accumulate: int | None = None,
        callbacks: Iterable[object] | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: int | None = None,
        resume: Resume = True,
        verbose: Verbosity = "auto",
    ) -> History:
        """Train on a file of JSON Lines, or a list, of `{"messages": ...}`, `{"prompt": ..., "completion": ...}` or
        `{"text": ...}`.

        Of a chat, only the answers and their ends of turn count in the loss. A sample that is malformed, or whose
        answer would be cut off, is refused before the first step. The options are those of `TrainModel.fit`, and the
        history has the "perplexity" beside each loss.
        """
        check_flag("shuffle", shuffle)
        seed = check_integer("seed", seed, 0, 2**64 - 1)
        history = self._model.fit(
            self._batches(samples, seed if shuffle else None),
            epochs=epochs,
            validation_data=None if validation_data is None else self._batches(validation_data),
            seed=seed,
            schedule=schedule,
            accumulate=accumulate,
            callbacks=callbacks,
            checkpoint=checkpoint,
            checkpoint_every=checkpoint_every,
            resume=resume,
            verbose=verbose,
            feature_cache_mb=0,
        )
        for prefix in "", "val_":
            if losses := history.get(f"{prefix}loss"):
                history[f"{prefix}perplexity"] = list(map(perplexity_of, losses))
        return history

    def evaluate(self, samples: TextSamples, *, verbose: Verbosity = "auto") -> dict[str, float]:
        """Return the "loss" and the "perplexity" over all the tokens that count, for samples such as `fit` takes."""
        loss = self._model.evaluate(self._batches(samples), verbose=verbose)["loss"]
        return {"loss": loss, "perplexity": perplexity_of(loss)}

    def _batches(self, samples: TextSamples, seed: int | None = None) -> Batches:
        with PublicCall():
            tokens = self._tokenizer.encode_samples(samples)
        largest_id = max(tokens.values.max(), ~tokens.values.min())
        if largest_id >= self._base.contents.config.vocab_size:
            raise ModelError(
                f"The tokenizer of {self._base.name} gives these samples the token {largest_id}, and the model has "
                f"only {self._base.contents.config.vocab_size} tokens. Use the model's own tokenizer."
            )
        return Batches(tokens, self._model.batch_size, seed)

    def generate(self, prompt: str | Sequence[Mapping[str, str]], *, max_new_tokens: int = 64) -> str:
        """Return the greedy answer to a user's text, or to a list of messages. This is for checks, and is not fast.

        The answer ends at the end of turn, after `max_new_tokens`, or when it has filled `max_length` with the prompt.
        """
        check_integer("max_new_tokens", max_new_tokens, 1)
        with PublicCall():
            ids, stop_ids = self._tokenizer.encode_prompt(prompt)
            answer: list[int] = []
            for _ in range(min(max_new_tokens, self._tokenizer.max_length - len(ids))):
                token = self._next_token(ids + answer)
                if token in stop_ids:
                    break
                answer.append(token)
            return self._tokenizer.decode(answer)

    def _next_token(self, ids: list[int]) -> int:
        length = min(math.ceil(len(ids) / _GENERATION_STRIDE) * _GENERATION_STRIDE, self._tokenizer.max_length)
        input_ids = np.zeros((1, length), np.int32)
        input_ids[0, : len(ids)] = ids
        logits = np.asarray(self._model.predict(input_ids, np.array([[len(ids) - 1]], np.int32)))
        if not np.isfinite(logits).all():
            raise DivergenceError("The model's logits are NaN or infinite, so it has no answer.")
        return int(logits.argmax())

    def save_adapter(self, path: PathLike) -> None:
        """Write the adapters as a folder for peft, or for `llama.cpp --lora` if the name ends in .gguf."""
        with PublicCall():
            from mslite_train.language import writers

            writers.save_adapter(self._model, self._base, path)

    def export(self, path: PathLike) -> None:
        """Write the base's own float weights with the adapters merged into them, and its tokenizer and template.

        A name that ends in .gguf gives a Q8_0 model for llama.cpp, and one with no suffix a Hugging Face folder in
        float32. Before any training, this writes the base, which a GGUF adapter needs.
        """
        with PublicCall():
            from mslite_train.language import writers

            writers.export(self._model, self._base, path)

    def load_adapter(self, folder: PathLike) -> None:
        """Load adapters from a peft folder, as `TrainModel.load_adapter` does."""
        self._model.load_adapter(folder)


def perplexity_of(loss: float) -> float:
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf
