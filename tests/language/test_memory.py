"""What keeps a language model small: a streamed training file, made in a child, and steps that recompute."""

import tracemalloc

import numpy as np
import pytest
from language.folders import write_folder

import mslite_train as mt
from mslite_train.api.train_model import trainer_of
from mslite_train.language import compiling

SHAPES = {"input_ids": (1, 64), "logits_at": (1, 64)}


def options_with(lora, optimizer):
    return compiling.TrainingOptions(lora, optimizer, quantize_frozen=True, max_length=64, batch_size=1, clip_norm=1.0)


def test_the_training_file_is_written_without_holding_the_base(tmp_path):
    write_folder(tmp_path / "model", "llama", vocab_size=2**16, hidden_size=256, num_hidden_layers=1)
    tracemalloc.start()
    try:
        compiling.write_training_file(tmp_path / "train.ms", tmp_path / "model", options_with(mt.LoRA(), mt.Adam()))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**16 * 256 <= (tmp_path / "train.ms").stat().st_size


@pytest.mark.parametrize("optimizer", [mt.Adam(betas=(0.8, np.float32(0.9))), mt.SGD(momentum=0.5, nesterov=np.True_)])
def test_a_child_writes_what_make_trainable_returns(tmp_path, monkeypatch, optimizer):
    write_folder(tmp_path / "model", "qwen2")
    lora = mt.LoRA(4, targets=["q_proj"], dropout=0.1)
    monkeypatch.setattr(compiling, "_LARGE_MODEL_BYTES", 0)
    monkeypatch.delattr(compiling, "write_adapter_model")
    compiling.write_training_file(tmp_path / "train.ms", tmp_path / "model", options_with(lora, optimizer))
    options = {"batch_size": 1, "input_shapes": SHAPES, "quantize_frozen": True, "clip_norm": 1.0}
    expected = mt.make_trainable(tmp_path / "model", lora=lora, optimizer=optimizer, **options)
    assert (tmp_path / "train.ms").read_bytes() == expected


def test_the_error_of_a_child_is_raised_as_it_is(tmp_path, monkeypatch):
    write_folder(tmp_path / "model", "llama")
    monkeypatch.setattr(compiling, "_LARGE_MODEL_BYTES", 0)
    options = options_with(mt.LoRA(targets=["no_proj"]), mt.Adam())
    with pytest.raises(mt.InputError, match="no_proj"):
        compiling.write_training_file(tmp_path / "train.ms", tmp_path / "model", options)


def test_a_preferred_size_changes_no_loss_and_refuses_no_step(tmp_path):
    write_folder(tmp_path / "model", "llama", num_hidden_layers=4)
    data = mt.make_trainable(tmp_path / "model", lora=mt.LoRA(), batch_size=4, input_shapes={"input_ids": (4, 64)})
    tokens = np.random.default_rng(0).integers(0, 200, (4, 65))
    with mt.TrainModel(data) as plain, mt.TrainModel(data) as small:
        trainer_of(small).prefer_memory(1)
        for length in 64, 20, 64:
            batch = tokens[:, :length], tokens[:, 1 : length + 1]
            assert small.step(*batch) == plain.step(*batch)
        if trainer_of(small).session.is_tuned:
            assert small.memory_mb < plain.memory_mb
