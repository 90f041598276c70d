import copy
import gc

import numpy as np
import pytest
from support import model_path

import mslite_train as mt
from mslite_train import capi


def test_context_and_device_keep_their_settings():
    with capi.DeviceInfo(capi.DeviceType.KIRIN_NPU) as npu:
        npu.frequency, npu.provider, npu.provider_device = 2, "maker", "chip"
        assert (npu.type, npu.frequency, npu.provider, npu.provider_device) == (2, 2, "maker", "chip")
    cpu = capi.DeviceInfo()
    cpu.float16 = True
    assert (cpu.float16, cpu.frequency) == (True, -1)
    context = capi.Context(threads=3, devices=[cpu])
    context.affinity_mode, context.affinity_cores, context.parallel = 1, [0], True
    assert (context.threads, context.affinity_mode, context.affinity_cores, context.parallel) == (3, 1, (0,), True)


def test_train_config_keeps_its_settings():
    config = capi.TrainConfig()
    assert config.loss_names == ("loss_fct", "_loss_fn", "SigmoidCrossEntropy")
    config.loss_names, config.optimization_level = ["a", "ß"], capi.OptimizationLevel.O2
    assert (config.loss_names, config.optimization_level) == (("a", "ß"), 2)


def test_what_a_build_took_over_cannot_be_used_or_freed_again():
    device, config = capi.DeviceInfo(), capi.TrainConfig()
    context = capi.Context(devices=[device])
    model = capi.Model(model_path("mlp_sgd"), context=context, train=config)
    for handle, attribute in (device, "type"), (context, "threads"), (config, "loss_names"):
        with pytest.raises(mt.ClosedError, match="belongs to"):
            getattr(handle, attribute)
        handle.close()
    with pytest.raises(mt.ClosedError):
        capi.Model(model_path("mlp_sgd"), context=context)
    assert model.learning_rate == pytest.approx(0.05)


def test_a_models_tensors_keep_it_alive_and_end_with_it():
    weight = capi.Model(model_path("mlp_sgd"), train=capi.TrainConfig()).get_weights()[0]
    gc.collect()
    assert weight.read().shape == (64, 784)
    model = capi.Model(model_path("mlp_sgd"), train=capi.TrainConfig())
    tensors = model.inputs[0], model.get_weights()[0]
    with pytest.raises(mt.UnsupportedError, match="belongs to a model"):
        tensors[0].shape = (1, 784)
    model.close()
    model.close()
    for use in (*(tensor.read for tensor in tensors), model.run_step):
        with pytest.raises(mt.ClosedError):
            use()


@pytest.mark.parametrize(
    "value", [np.float32(3), np.arange(6).reshape(2, 3).T, np.array([True]), np.ones((0, 2), np.uint8)]
)
def test_a_tensor_holds_a_copy(value):
    tensor = capi.Tensor("naïve", value)
    assert (tensor.name, tensor.shape, tensor.dtype) == ("naïve", value.shape, value.dtype)
    assert (tensor.size, tensor.nbytes) == (value.size, value.nbytes)
    np.testing.assert_array_equal(tensor.read(), value)


def test_changing_and_cloning_a_tensor():
    tensor = capi.Tensor("a", np.arange(6, dtype=np.int32))
    clone = tensor.clone()
    tensor.name, tensor.shape, tensor.format = "b", (2, 3), capi.Format.NC
    assert (tensor.name, tensor.format, tensor.read()[1, 0]) == ("b", capi.Format.NC, 3)
    tensor.shape, tensor.data_type = (100, 100), capi.DataType.FLOAT64
    np.testing.assert_array_equal(tensor.read(), np.zeros((100, 100)))
    tensor.close()
    assert (clone.name, clone.read().tolist()) == ("a_duplicate", [0, 1, 2, 3, 4, 5])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: capi.Tensor("a", ["text"]),
        lambda: capi.Tensor("a", np.zeros((1,) * 9)),
        lambda: capi.Tensor("a", [1.0]).write([1.0, 2.0]),
        lambda: capi.Context(threads=0),
        lambda: capi.Context(threads=10_000),
        lambda: capi.DeviceInfo(7),
        lambda: capi.TrainConfig(loss_names=[]),
        lambda: copy.deepcopy(capi.Context()),
    ],
)
def test_mistakes_raise(mistake):
    with pytest.raises(mt.Error):
        mistake()
