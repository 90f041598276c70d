"""A folder gives the same outputs here and in peft, whichever wrote it, or is refused."""

import copy
import json
import warnings

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from torch import nn

import mslite_train as mt

pytestmark = pytest.mark.filterwarnings("ignore")
EXPORTERS = {
    "new": {"optimize": False, "verbose": False},
    "optimized": {"verbose": False},
    "old": {"dynamo": False, "training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False},
    "old optimized": {"dynamo": False},
}


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.head, self.spare = nn.Parameter(torch.ones(8)), nn.Linear(8, 8), nn.Linear(2, 2)

    def forward(self, x):
        return x + self.gain * self.head(x)


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("calls", torch.zeros(1))


class Mixed(nn.Module):
    """Its names collide: `head` and `block.head`, `fc` and `stack.1.fc`."""

    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.plain_norm = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.BatchNorm1d(8, affine=False)
        self.twice, self.masked, self.block = nn.Linear(8, 8), Masked(), Scaled()
        self.stack = nn.Sequential(nn.Tanh(), nn.Sequential())
        self.stack[1].add_module("fc", nn.Linear(8, 8))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.twice(self.twice(self.norm(self.fc(x)).tanh()).tanh())
        return self.head(self.stack(self.plain_norm(self.block(self.masked(x)))))


class Indirect(nn.Module):
    """Only `fc` and `head` are linear modules that are called and have a weight of their own."""

    def __init__(self):
        super().__init__()
        self.fc, self.attention = nn.Linear(6, 8), nn.MultiheadAttention(8, 2, batch_first=True)
        self.read, self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight, self.head = self.first.weight, nn.Linear(8, 3)

    def forward(self, x):
        x = self.fc(x)
        x = self.attention(x, x, x, need_weights=False)[0].mean(1)
        x = nn.functional.linear(x, self.read.weight, self.read.bias).tanh()
        return self.head(self.second(self.first(x).tanh()))


def llama(kind=hf.LlamaForCausalLM, *, tied=True):
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}
    options = {"tie_word_embeddings": tied, "use_cache": False, "initializer_range": 0.3, "pad_token_id": 0}
    return kind(hf.LlamaConfig(**sizes, num_attention_heads=2, **options))


def untied_llama():
    return llama(tied=False)


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, use_cache=False))


def roberta():
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}
    return hf.RobertaForSequenceClassification(hf.RobertaConfig(**sizes, num_attention_heads=2, num_labels=3))


def nested():
    return nn.Sequential(nn.Linear(6, 8), nn.Sequential(nn.Tanh(), nn.Linear(8, 8)), nn.Linear(8, 3))


def normalized():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


class Pair:
    """A network in PyTorch, and its ONNX file."""

    def __init__(self, make, exporter, folder):
        torch.manual_seed(0)
        self.net, self.path = make(), folder / "net.onnx"
        if isinstance(self.net, hf.PreTrainedModel):
            self.x = torch.randint(2, 20, (4, 6))
        else:
            self.x = torch.randn((4, 5, 6) if make is Indirect else (4, 6))
        exported = copy.deepcopy(self.net).train(exporter in ("new", "old"))
        dynamic = {"dynamic_shapes": [{0: "batch"}]} if make is untied_llama else {}
        torch.onnx.export(exported, (self.x,), self.path, **EXPORTERS[exporter], **dynamic)

    def ours(self, targets, **options):
        lora = mt.LoRA(2, 4, targets=targets)
        return mt.TrainModel(mt.make_trainable(self.path, lora=lora, batch_size=4, optimizer=mt.SGD(0.3), **options))

    def trained(self, targets, **options):
        model = self.ours(targets, **options)
        labels = np.random.default_rng(0).integers(0, 3, model.predict(self.x.numpy()).shape[:-1])
        for _ in range(4):
            model.step(self.x.numpy(), labels)
        return model

    def theirs(self, **options):
        tuned = peft.get_peft_model(copy.deepcopy(self.net), peft.LoraConfig(r=2, lora_alpha=4, **options)).eval()
        with torch.no_grad():
            for name, weight in tuned.named_parameters():
                if weight.requires_grad and "out_proj.lora_B" not in name:  # No gradient reaches that one.
                    weight += 0.2 * torch.randn_like(weight)
        return tuned

    def opened_by_peft(self, folder):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "(?s).*(missing|unexpected|fan_in_fan_out)")
            return peft.PeftModel.from_pretrained(copy.deepcopy(self.net), folder).eval()

    def assert_agree(self, model, tuned):
        with torch.no_grad():
            wanted = tuned(self.x)
        np.testing.assert_allclose(model.predict(self.x.numpy()), getattr(wanted, "logits", wanted), atol=1e-4)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    made = {}

    def pair(make, exporter="new"):
        if (make, exporter) not in made:
            made[make, exporter] = Pair(make, exporter, tmp_path_factory.mktemp("net"))
        return made[make, exporter]

    return pair


def config_in(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def adapted_layers(model):
    return {name.removesuffix(".lora_A.weight") for name in model.get_weights() if name.endswith(".lora_A.weight")}


@pytest.mark.parametrize(
    ("make", "exporter", "targets", "trainable", "copied"),
    [
        (Mixed, "new", "twice", ["norm.*", "block.gain", "masked.*", "head.*"], ["norm", "plain_norm"]),
        (Mixed, "old", "twice", ["norm.bias", "block.gain", "head.*"], ["norm", "plain_norm"]),
        (Mixed, "new", "f?", ["fc.*", "stack.*"], ["plain_norm", "stack.1.fc"]),
        (Mixed, "new", "all-linear", [], ["plain_norm"]),
        (nested, "new", "[0]", ["2.*"], None),
        (nested, "old optimized", None, [], None),
        (Indirect, "new", "fc", ["attention.*", "read.*", "second.*"], ["attention.out_proj", "read"]),
        (Indirect, "old", "fc", ["first.*"], None),
        (llama, "optimized", None, ["*.norm.*"], ["model.norm"]),
        (llama, "optimized", "*", [], None),
        (gpt2, "new", "all-linear", ["*.c_attn.bias"], None),
    ],
)
def test_peft_gives_the_outputs_that_were_trained(pairs, tmp_path, make, exporter, targets, trainable, copied):
    pair = pairs(make, exporter)
    model, other = pair.trained(targets, trainable=trainable), pair.ours(targets, trainable=trainable)
    model.save_adapter(tmp_path)
    assert config_in(tmp_path)["modules_to_save"] == copied
    other.load_adapter(tmp_path)
    for net in model, other:
        pair.assert_agree(net, pair.opened_by_peft(tmp_path))


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("targets", ["out_proj", "in_proj_weight", "read", "[fs][ie][rc]*"])
def test_an_adapter_that_peft_would_not_call_is_refused(pairs, tmp_path, exporter, targets):
    model = pairs(Indirect, exporter).ours(targets)
    with pytest.raises(mt.UnsupportedError, match="calls of one linear module"):
        model.save_adapter(tmp_path / "adapter")
    assert not (tmp_path / "adapter").exists()


def test_a_weight_with_a_batch_norm_folded_in_is_refused(pairs, tmp_path):
    pair = pairs(normalized, "optimized")
    for options in {"targets": "0"}, {"targets": "3", "trainable": "0.*"}:
        with pytest.raises(mt.UnsupportedError, match="folded a batch norm"):
            pair.ours(**options).save_adapter(tmp_path)
    pair.theirs(target_modules=["3"], modules_to_save=["0"]).save_pretrained(tmp_path)
    with pytest.raises(mt.InputError, match="folded a batch norm"):
        pair.ours("3").load_adapter(tmp_path)


@pytest.mark.parametrize(
    ("make", "exporter", "targets", "options"),
    [
        (normalized, "new", "0", {"target_modules": ["0"], "bias": "all", "modules_to_save": ["3"]}),
        (normalized, "new", "0", {"target_modules": "0", "bias": "lora_only", "modules_to_save": ["1"]}),
        *(
            (nested, "new", "2", {"target_modules": ["2"], "init_lora_weights": start})
            for start in (False, "gaussian", "orthogonal", "nora", "mica")
        ),
        (Indirect, "new", ["fc", "head"], {"target_modules": ["fc", "head", "out_proj"]}),
        (llama, "optimized", "all-linear", {"target_modules": "all-linear", "task_type": "CAUSAL_LM"}),
        (llama, "optimized", "lm_head", {"target_modules": ["lm_head"]}),
        (roberta, "optimized", "query", {"target_modules": ["query"], "task_type": "SEQ_CLS"}),
    ],
)
def test_a_folder_of_peft_keeps_its_meaning_when_it_is_saved_again(pairs, tmp_path, make, exporter, targets, options):
    pair = pairs(make, exporter)
    tuned, model = pair.theirs(**options), pair.ours(targets)
    tuned.save_pretrained(tmp_path / "first")
    model.load_adapter(tmp_path / "first")
    pair.assert_agree(model, tuned)
    model.save(tmp_path / "net.ms")
    mt.TrainModel(tmp_path / "net.ms").save_adapter(tmp_path / "second")
    pair.assert_agree(model, again := pair.opened_by_peft(tmp_path / "second"))
    again.save_pretrained(tmp_path / "third")
    pair.assert_agree(model, peft.PeftModel.from_pretrained(copy.deepcopy(pair.net), tmp_path / "third").eval())
    assert config_in(tmp_path / "second")["task_type"] == options.get("task_type")


@pytest.mark.parametrize(
    ("make", "exporter", "targets", "options", "cause"),
    [
        (llama, "optimized", "q_proj", {"modules_to_save": ["lm_head"]}, "serves two layers"),
        (llama, "optimized", "q_proj", {"modules_to_save": ["embed_tokens"]}, "embed_tokens"),
        (llama, "optimized", "q_proj", {"trainable_token_indices": [3]}, "trainable_token_indices"),
        (Indirect, "new", "fc", {"modules_to_save": ["second"]}, "serves two layers"),
        (Indirect, "new", "second", {}, "is shared"),
        (Indirect, "new", "out_proj", {}, "another kind of module"),
        (nested, "new", "2", {"init_lora_weights": "pissa_niter_2"}, "init_lora_weights=pissa_niter_2"),
        (nested, "new", "2", {"use_rslora": True}, "use_rslora"),
    ],
)
def test_a_folder_that_would_mean_something_else_is_refused(pairs, tmp_path, make, exporter, targets, options, cause):
    pair = pairs(make, exporter)
    pair.theirs(target_modules=[targets], **options).save_pretrained(tmp_path)
    with pytest.raises(mt.InputError, match=cause):
        pair.ours(targets).load_adapter(tmp_path)


@pytest.mark.parametrize("make", [llama, untied_llama, gpt2, roberta, normalized])
def test_all_linear_has_the_layers_that_it_has_in_peft(pairs, make):
    pair, has_classifier = pairs(make, "new" if make in (gpt2, normalized) else "optimized"), make is roberta
    tuned = pair.theirs(target_modules="all-linear", task_type="SEQ_CLS" if has_classifier else None)
    model = pair.ours("all-linear", trainable=["classifier.*"] if has_classifier else [])
    assert adapted_layers(model) == set(tuned.targeted_module_names)
