"""Adapters' folders and training files as releases wrote them, for a model whose head is tied to its embedding."""

import json
import shutil
from pathlib import Path

import numpy as np
from onnx import numpy_helper, parser
from safetensors.numpy import load_file

import mslite_train as mt

HERE = Path(__file__).parent
TOKENS = np.arange(48).reshape(16, 3) * 5 % 9
LABELS = (TOKENS + 1) % 9
_RANDOM = np.random.RandomState(0)
BASE = {
    name: _RANDOM.normal(0, 1, shape).astype(np.float32)
    for name, shape in {"embed.weight": (9, 4), "mix.weight": (4, 4), "mix.bias": (4,)}.items()
}


def adapted(**targets):
    net = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (int64[N, 3] x) => (float[N, 3, 9] y) {
            a = Gather ("embed.weight", x)
            b = MatMul (a, "mix.weight")
            c = Add (b, "mix.bias")
            d = Transpose ("embed.weight")
            y = MatMul (c, d)
        }""")
    net.graph.node[-1].name = "/lm_head/MatMul"
    net.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in BASE.items())
    lora = mt.LoRA(2, 4, **targets)
    return mt.TrainModel(mt.make_trainable(net.SerializeToString(), lora=lora, optimizer=mt.Adam(0.05), batch_size=8))


def outputs_of(folder):
    stored = load_file(folder / "adapter_model.safetensors")
    tensors = {key.removeprefix("base_model.model."): array for key, array in stored.items()}

    def change(layer):
        if f"{layer}.lora_A.weight" not in tensors:
            return 0
        return 2 * (tensors[f"{layer}.lora_B.weight"] @ tensors[f"{layer}.lora_A.weight"]).T

    bias = tensors.get("mix.base_layer.bias", BASE["mix.bias"])
    hidden = BASE["embed.weight"][TOKENS] @ (BASE["mix.weight"] + change("mix")) + bias
    return hidden @ (BASE["embed.weight"].T + change("lm_head"))


def test_a_run_from_when_the_default_adapted_a_tied_head_goes_on_with_every_layer_as_a_target(tmp_path):
    """The checkpoint is from after two epochs, and the adapter from after four."""
    folder, loaded, resumed = HERE / "tied_head_f8f6cd1", adapted(targets="*"), adapted(targets="*")
    loaded.load_adapter(folder)
    resumed.fit(TOKENS, LABELS, epochs=4, seed=0, verbose=0, checkpoint=shutil.copy(folder / "run.ckpt", tmp_path))
    for model in loaded, resumed:
        np.testing.assert_allclose(model.predict(TOKENS), outputs_of(folder), atol=1e-3)


def test_a_folder_of_version_1_loads_even_without_its_config(tmp_path):
    shutil.copy(HERE / "adapter_1" / "adapter_model.safetensors", tmp_path)
    for folder in HERE / "adapter_1", tmp_path:
        model = adapted()
        model.load_adapter(folder)
        np.testing.assert_allclose(model.predict(TOKENS), outputs_of(folder), atol=1e-4)
        assert list(model.class_names) == list("abcdefghi")


def test_a_training_file_remembers_what_an_adapter_brought(tmp_path):
    mt.TrainModel(HERE / "adapter_1" / "loaded.ms").save_adapter(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["base_model_name_or_path"] == "org/net"
    np.testing.assert_array_equal(outputs_of(tmp_path), outputs_of(HERE / "adapter_1"))
