"""What an adapter's folder records, which folders are refused, and what a kill leaves of one."""

import contextlib
import json
import os
import random
import shutil
import signal
import sys

import numpy as np
import pytest
from onnx_text import source, weights
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import mslite_train as mt
from mslite_train.system import files

X, Y = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32), np.arange(8) % 3
TOKENS = np.arange(24).reshape(8, 3) % 9
CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
SHAPES = {"body.weight": (6, 4), "body.bias": (6,), "fc.weight": (3, 6), "fc.bias": (3,)}
BASE = dict(zip(SHAPES, weights(**{f"w{n}": shape for n, shape in enumerate(SHAPES.values())}).values(), strict=True))
BODY = """a = Gemm <transB = 1> (x, "body.weight", "body.bias")
    b = Tanh (a)
    y = Gemm <transB = 1> (b, "fc.weight", "fc.bias")"""


def adapted(base=BASE, alpha=6, targets="body", **options):
    net, lora = source("float[N, 4] x", BODY, base), mt.LoRA(2, alpha, targets=targets)
    return mt.TrainModel(mt.make_trainable(net, lora=lora, batch_size=8, optimizer=mt.Adam(0.05), **options), threads=1)


def trained(**options):
    model = adapted(**options)
    model.fit(X, Y, epochs=3, verbose=0)
    return model


def as_peft_writes(folder, others=None, **config):
    """Returns the outputs that the folder stands for."""
    down, up = weights(down=(2, 4), up=(6, 2)).values()
    tensors = {"body.lora_A.weight": down, "body.lora_B.weight": up, **(others or {})}
    folder.mkdir(exist_ok=True)
    save_file({PREFIX + name: array for name, array in tensors.items()}, folder / WEIGHTS, {"format": "pt"})
    settings = {"peft_type": "LORA", "peft_version": "0.22.0", "r": 2, "lora_alpha": 6, "target_modules": ["body"]}
    (folder / CONFIG).write_text(json.dumps(settings | config))
    w = BASE | {name.replace(".base_layer", ""): array for name, array in tensors.items()}
    return np.tanh(X @ (w["body.weight"] + 3 * up @ down).T + w["body.bias"]) @ w["fc.weight"].T + w["fc.bias"]


def other_head():
    return {"fc.weight": -BASE["fc.weight"], "fc.bias": BASE["fc.bias"]}


def test_an_adapter_refuses_another_base(tmp_path):
    trained().save_adapter(tmp_path)
    other = adapted(BASE | {"body.bias": BASE["body.bias"] + 1})
    before = other.predict(X)
    with pytest.raises(mt.InputError, match=r"another base.*body\.bias"):
        other.load_adapter(tmp_path)
    np.testing.assert_array_equal(other.predict(X), before)


def test_class_names_come_with_a_head_and_never_outlast_theirs(tmp_path):
    model, other = trained(num_classes=3), adapted(num_classes=3)
    model.save_adapter(tmp_path / "unnamed")
    model.set_class_names(["ash", "elm", "oak"])
    model.save_adapter(tmp_path / "trees")
    other.set_class_names(["red", "green", "blue"])
    other.load_adapter(tmp_path / "unnamed")
    assert not other.class_names
    other.load_adapter(tmp_path / "trees")
    assert list(other.class_names) == ["ash", "elm", "oak"]


def test_a_folder_without_a_head_leaves_the_class_names(tmp_path):
    model = adapted()
    model.set_class_names(["red", "green", "blue"])
    as_peft_writes(tmp_path, {"body.weight": -BASE["body.weight"], "fc.bias": -BASE["fc.bias"]}, bias="all")
    model.load_adapter(tmp_path)
    assert list(model.class_names) == ["red", "green", "blue"]


def test_what_was_loaded_is_saved_again_after_reopening(tmp_path):
    known = {"base_model_name_or_path": "org/net", "revision": "v2", "task_type": "FEATURE_EXTRACTION"}
    others = other_head() | {"body.base_layer.bias": -BASE["body.bias"]}
    wanted = as_peft_writes(tmp_path / "first", others, modules_to_save=["fc"], bias="lora_only", **known)
    model, fresh = adapted(), adapted()
    model.load_adapter(tmp_path / "first")
    model.save(tmp_path / "net.ms")
    mt.TrainModel(tmp_path / "net.ms").save_adapter(tmp_path / "second")
    config = json.loads((tmp_path / "second" / CONFIG).read_text())
    assert config.items() >= (known | {"modules_to_save": ["fc"], "bias": "lora_only"}).items()
    assert load_file(tmp_path / "second" / WEIGHTS).keys() == load_file(tmp_path / "first" / WEIGHTS).keys()
    fresh.load_adapter(tmp_path / "second")
    np.testing.assert_allclose(fresh.predict(X), wanted, atol=1e-4)


def test_the_head_of_one_adapter_does_not_stay_under_the_next(tmp_path):
    as_peft_writes(tmp_path / "with", other_head(), modules_to_save=["fc"])
    as_peft_writes(tmp_path / "without")
    model = adapted()
    model.load_adapter(tmp_path / "with")
    with pytest.raises(mt.InputError, match=r"needs the base's 'fc\.weight'"):
        model.load_adapter(tmp_path / "without")


@pytest.mark.parametrize(
    ("others", "config", "cause"),
    [
        ({}, {"a_later_variant": {"size": 2}}, "a_later_variant"),
        ({}, {"a_later_index": 0}, "a_later_index"),
        ({}, {"init_lora_weights": "a_later_start"}, "a_later_start"),
        ({}, {"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({}, {"bias": "some"}, "bias=some"),
        ({}, {"modules_to_save": "fc"}, "no list of names"),
        ({}, {"exclude_modules": ["body"]}, "does not target 'body'"),
        ({"fc.bias": BASE["fc.bias"]}, {"modules_to_save": ["fc"]}, r"'fc\.weight', which it lacks"),
        ({"fc.scale": BASE["fc.bias"]}, {}, r"'fc\.scale', which the model has not"),
        ({"fc.bias": BASE["fc.bias"] * np.nan}, {}, "has nan"),
    ],
)
def test_what_is_not_known_to_be_plain_is_refused_and_changes_nothing(tmp_path, others, config, cause):
    as_peft_writes(tmp_path, others, **config)
    model = adapted()
    before = model.predict(X)
    with pytest.raises(mt.InputError, match=cause):
        model.load_adapter(tmp_path)
    np.testing.assert_array_equal(model.predict(X), before)


def test_a_key_that_is_not_set_is_no_obstacle(tmp_path):
    wanted = as_peft_writes(tmp_path, a_later_flag=False, a_later_config=None, rank_pattern={}, qalora_group_size=16)
    model = adapted()
    model.load_adapter(tmp_path)
    np.testing.assert_allclose(model.predict(X), wanted, atol=1e-4)


def test_a_pickle_and_a_newer_version_are_refused(tmp_path):
    adapted().save_adapter(tmp_path)
    save_file(load_file(tmp_path / WEIGHTS), tmp_path / WEIGHTS, {"mslite-train adapter": '{"version": 99}'})
    with pytest.raises(mt.InputError, match="newer version 99"):
        adapted().load_adapter(tmp_path)
    (tmp_path / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(mt.InputError, match="pickle"):
        adapted().load_adapter(tmp_path)


def test_a_config_from_another_run_is_refused(tmp_path):
    trained(alpha=6).save_adapter(tmp_path / "first")
    trained(alpha=20).save_adapter(tmp_path / "second")
    shutil.copy(tmp_path / "second" / WEIGHTS, tmp_path / "first")
    with pytest.raises(mt.InputError, match="is not theirs"):
        adapted(alpha=6).load_adapter(tmp_path / "first")


def test_weights_that_have_diverged_replace_no_adapter(tmp_path):
    model = adapted(loss="mse", trainable="fc.*")
    model.save_adapter(tmp_path)
    before = (tmp_path / WEIGHTS).read_bytes()
    model.learning_rate = 1e30
    with contextlib.suppress(mt.DivergenceError):
        for _ in range(5):
            model.step(X, X[:, :3])
    with pytest.raises(mt.DivergenceError):
        model.save_adapter(tmp_path)
    assert (tmp_path / WEIGHTS).read_bytes() == before


def with_a_tied_head(targets):
    body = """a = Gather ("embed.weight", x)
        b = MatMul (a, "mix.weight")
        ["/lm_head/MatMul"] y = MatMul (b, "embed.weight_transposed")"""
    table, mix = weights(table=(9, 4), mix=(4, 4)).values()
    net = source("int64[N, 3] x", body, {"embed.weight": table, "embed.weight_transposed": table.T, "mix.weight": mix})
    return mt.TrainModel(mt.make_trainable(net, lora=mt.LoRA(2, **targets), batch_size=8, optimizer=mt.Adam(0.05)))


@pytest.mark.parametrize("targets", [{}, {"targets": "all-linear"}])
def test_a_tied_head_gets_an_adapter_only_when_asked(tmp_path, targets):
    model, everything = with_a_tied_head(targets), with_a_tied_head({"targets": "*"})
    assert model.get_weights(trainable=True).keys() == {"mix.lora_A.weight", "mix.lora_B.weight"}
    everything.step(TOKENS, np.roll(TOKENS, 1))
    everything.save_adapter(tmp_path)
    with pytest.raises(mt.InputError, match=r"adapters on 'lm_head'.*\"\*\""):
        model.load_adapter(tmp_path)


def test_all_linear_leaves_out_a_layer_that_trains_whole():
    names = adapted(targets="all-linear", trainable="fc.*").get_weights(trainable=True).keys()
    assert names == {"body.lora_A.weight", "body.lora_B.weight", "fc.weight", "fc.bias"}


def save_until_killed(path, folder, lines):
    """The child is killed after so many lines of the code that writes files. Returns whether it got to the end."""

    def count(frame, event, argument):
        nonlocal lines
        if frame.f_code.co_filename != files.__file__:
            return None
        lines -= 1
        if lines < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return count

    child = os.fork()
    if not child:
        try:
            model = mt.TrainModel(path, threads=1)
            sys.settrace(count)
            model.save_adapter(folder)
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_hundred_kills_never_leave_a_mixed_pair(tmp_path):
    old, new, readers = trained(alpha=6), trained(alpha=20), {alpha: adapted(alpha=alpha) for alpha in (6, 20)}
    old.save_adapter(tmp_path / "ours")
    new.save(tmp_path / "new.ms")
    wanted = {"ours": old.predict(X), "peft": as_peft_writes(tmp_path / "peft")}
    longest = next(n for n in range(20, 2000, 20) if save_until_killed(tmp_path / "new.ms", tmp_path / f"whole{n}", n))
    assert longest > 20, "No save was killed, and so the loop below would never end."
    moments, folder, outcomes, kills = random.Random(0), tmp_path / "adapter", set(), 0
    while kills < 100:
        start = moments.choice(["ours", "peft"])
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(tmp_path / start, folder)
        (folder / "notes.txt").write_text("mine")
        kills += not save_until_killed(tmp_path / "new.ms", folder, moments.randrange(longest))
        assert (folder / "notes.txt").read_text() == "mine"
        with safe_open(folder / WEIGHTS, "np") as file:
            is_new = '"lora_alpha": 20' in file.metadata().get("mslite-train adapter", "")
        alpha, has_config = 20 if is_new else 6, (folder / CONFIG).exists()
        outcomes.add((is_new, has_config))
        if has_config:  # peft reads nothing else.
            assert json.loads((folder / CONFIG).read_text())["lora_alpha"] == alpha
        if has_config or is_new or start == "ours":
            readers[alpha].load_adapter(folder)
            np.testing.assert_allclose(
                readers[alpha].predict(X), new.predict(X) if is_new else wanted[start], atol=1e-4
            )
    assert len(outcomes) == 4
