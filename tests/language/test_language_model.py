"""`LanguageModel` and `mslite-train lora` on a tiny model: training, resuming, the cache, and names on the hub."""

import errno
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from language.chats import GEMMA, chat, write_chat_folder
from language.folders import write_folder
from safetensors.numpy import load_file

import mslite_train as mt
from mslite_train import cli
from mslite_train.language import training_files
from mslite_train.language.base_model import find_model
from mslite_train.language.batches import Batches
from mslite_train.language.tokenizer import Tokenizer, Tokens

CHATS = [chat("When?", "At dawn."), chat("Who?", "Ada", "Why?", "No idea."), chat("Where?", "<eos> here")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield write_chat_folder(tmp_path_factory.mktemp("model"), GEMMA)


@pytest.fixture(autouse=True)
def _in_a_folder_with_chats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, CHATS)))


def lora(*arguments):
    return cli.main(["lora", *map(str, arguments), "--batch-size", "2", "--threads", "1"])


def test_batches_have_similar_lengths_and_every_sequence_once():
    lengths = np.random.default_rng(0).permutation(np.arange(2, 13))
    values = np.concatenate([[~0, *[length] * (length - 1)] for length in lengths])
    batches = Batches(Tokens(values, np.cumsum([0, *lengths])), 3, seed=0)
    orders = []
    for epoch in range(2):
        batches.set_epoch(epoch)
        orders.append([labels[:, 0].tolist() for _, _, labels in batches])
        assert sorted(orders[-1]) == [[2, 3, 4], [5, 6, 7], [8, 9, 10], [11, 12]]
    assert orders[0] != orders[1]


def test_a_run_resumes_exactly(folder):
    class Stop:
        def on_batch_end(self, step, logs):
            return step == 2

    tokens = Tokenizer(folder).encode_samples(CHATS)

    def run(name, samples=tokens, **options):
        with mt.LanguageModel(folder, batch_size=2, threads=1) as lm:
            history = lm.fit(samples, epochs=3, validation_data=tokens, **options)
            lm.save_adapter(name)
        return history, load_file(f"{name}/adapter_model.safetensors")

    wanted_history, wanted_weights = run("whole")
    run("stopped", checkpoint="run.ckpt", callbacks=[Stop()])
    history, weights = run("resumed", checkpoint="run.ckpt")
    assert history == wanted_history
    assert history["val_perplexity"] == pytest.approx(np.exp(history["val_loss"]))
    np.testing.assert_equal(weights, wanted_weights)
    with pytest.raises(mt.CheckpointError, match="other data"):
        run("other", [*CHATS[:2], chat("Where?", "There")], checkpoint="run.ckpt")


def test_the_command_teaches_answers_and_keeps_the_adapter(folder, capsys):
    Path("adapter").mkdir()
    assert lora(folder, "chats.jsonl", "--lr", 0.02, "--export", "tuned", "--prompt", "Where?") == 0
    output = capsys.readouterr()
    assert output.out.endswith("> Where?\n<eos> here\n")
    assert "perplexity" in output.out
    assert "tokens/s" in output.err
    assert Path("tuned/config.json").exists()
    with mt.LanguageModel(folder, batch_size=2) as lm:
        lm.load_adapter("adapter-2")
        assert lm.generate(CHATS[1]["messages"][:3]) == "No idea."
        assert lm.generate("Where?", max_new_tokens=1) == "<"


def test_the_command_checks_first_and_loses_no_adapter(folder, capsys, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(mt.LanguageModel, "export", fail)
    for flags in ["--export", "missing/tuned.gguf"], ["--export", "tuned.onnx"], ["--adapter", "chats.jsonl"]:
        assert lora(folder, "chats.jsonl", *flags) == 1
        assert flags[1] in capsys.readouterr().err
    assert lora(folder, "chats.jsonl", "--export", "tuned", "--adapter", "tuned/adapter") == 1
    assert "tuned/adapter is inside tuned" in capsys.readouterr().err
    assert lora(folder, "--lr", 0.02, "--export", "tuned") == 1  # It would write the base under that name.
    assert "nothing to train on" in capsys.readouterr().err
    assert os.listdir() == ["chats.jsonl"]
    assert lora(folder, "chats.jsonl", "--epochs", 1, "--export", "tuned") == 1
    assert "The adapter is in adapter," in capsys.readouterr().err
    assert Path("adapter/adapter_config.json").exists()


def test_the_cache_is_never_stale(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(training_files, "_KEPT_FILES", 2)
    folder = write_folder(tmp_path / "model", num_hidden_layers=1)
    written = []
    write = training_files.write_training_file
    monkeypatch.setattr(training_files, "write_training_file", lambda *a, **k: written.append(a[0]) or write(*a, **k))

    def is_made(**options):
        count = len(written)
        mt.LanguageModel(folder, **options).close()
        return len(written) > count

    assert is_made()
    assert not is_made(optimizer=mt.Adam(0.5))
    data = bytearray(written[0].read_bytes())
    data[len(data) // 2] ^= 1
    written[0].write_bytes(data)
    assert is_made()
    assert is_made(optimizer=mt.Adam(eps=1e-3))
    weights = folder / "model.safetensors"
    status = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert is_made()
    assert len(list(tmp_path.glob("mslite-train/*.ms"))) == 2


def test_a_name_fetches_only_what_is_needed_and_then_works_offline(tmp_path, monkeypatch):
    remote = write_folder(tmp_path / "remote", shards=2)
    needed = set(os.listdir(remote))
    (remote / "modeling.py").touch()
    repository = tmp_path / "hub" / "models--some--model"
    snapshot = repository / "snapshots" / ("a" * 40)
    is_online = True

    def download(name, file_name, revision):
        if not is_online:
            raise huggingface_hub.errors.LocalEntryNotFoundError("offline")
        if file_name == "chat_template.jinja":  # A mirror's plain 404 arrives like this.
            cause = OSError()
            cause.response = SimpleNamespace(status_code=404)
            raise huggingface_hub.errors.LocalEntryNotFoundError("404") from cause
        if not (remote / file_name).exists():
            raise huggingface_hub.errors.EntryNotFoundError("404")
        snapshot.mkdir(parents=True, exist_ok=True)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(snapshot.name)
        return str(shutil.copy(remote / file_name, snapshot))

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert find_model("some/model").folder == snapshot
    assert set(os.listdir(snapshot)) == needed
    is_online = False
    assert find_model("some/model").folder == snapshot
    with pytest.raises(mt.InputError, match=r"no folder other/model, .* offline"):
        find_model("other/model")
    with pytest.raises(mt.InputError, match="neither a folder"):
        find_model("./missing")
