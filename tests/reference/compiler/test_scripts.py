"""Each option of a training script against PyTorch: in plain steps, in virtual batches, and across a resume."""

import copy
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_compare import assert_close, export, statistics
from torchvision.ops import sigmoid_focal_loss

import mslite_train as mt
from mslite_train.compiler.losses import BinaryCrossEntropy, CrossEntropy, Focal, Huber

ROWS, STEPS, EPOCHS = 6, 4, 2
N, RANDOM = ROWS * STEPS, np.random.default_rng(0)
CLASSES, NUMBERS = RANDOM.integers(0, 4, N), RANDOM.normal(size=(N, 4)).astype(np.float32)
BITS, WEIGHTS = (NUMBERS > 0).astype(np.float32), RANDOM.uniform(0, 3, N).astype(np.float32)
BY_CLASS = [0.2, 1.0, 3.0, 0.5]
# The second batch has no label that counts.
SOME = np.where((RANDOM.random(N) < 0.3) | (np.arange(N) // ROWS == 1), -100, CLASSES)
TOKENS = np.where(RANDOM.random((N, 5)) < 0.3, -100, RANDOM.integers(0, 4, (N, 5)))
TENSOR = torch.tensor(BY_CLASS)


def dense():
    return nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 4))


def pixels():
    return nn.Sequential(nn.Conv1d(3, 6, 3, padding=1, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Conv1d(6, 4, 1))


def backbone():
    """Its frozen front is worth caching."""
    front = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*front, nn.Linear(16, 4))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.box, self.kind = nn.Linear(7, 9), nn.Linear(9, 4), nn.Linear(9, 4)

    def forward(self, x):
        return self.box(hidden := self.body(x).tanh()), self.kind(hidden)


def entropy(output, labels, **options):
    """PyTorch gives NaN where no label counts."""
    counted = (labels != options.get("ignore_index", -100)).any()
    return F.cross_entropy(output, labels, **options) if counted else output.sum() * 0


def each_entropy(output, labels):
    return F.cross_entropy(output, labels, reduction="none")


def dice(labels, outputs):
    chances = 1 / (1 + np.exp(-outputs))
    return 1 - (2 * (chances * labels).sum(axis=1) + 1) / (chances.sum(axis=1) + labels.sum(axis=1) + 1)


def torch_dice(output, labels):
    chances = output.sigmoid()
    return 1 - (2 * (chances * labels).sum(1) + 1) / (chances.sum(1) + labels.sum(1) + 1)


def pinball(labels, outputs):
    error = labels - outputs
    return np.maximum(0.9 * error, -0.1 * error).mean(axis=1)


def contrastive(same, outputs):
    distance = np.linalg.norm(outputs[:, :2] - outputs[:, 2:], axis=1)
    return np.where(same == 1, distance**2, np.clip(1 - distance, 0, None) ** 2)


def torch_contrastive(output, same):
    distance = (output[:, :2] - output[:, 2:]).norm(dim=1)
    return torch.where(same == 1, distance**2, (1 - distance).relu() ** 2).mean()


def triplet(labels, outputs):
    """Each row's hardest positive and negative in the batch."""
    squares = (outputs**2).sum(1)
    distances = np.sqrt(np.maximum(squares[:, None] + squares[None] - 2 * outputs @ outputs.T, 0) + 0.01)
    same = labels[:, None] == labels[None, :]
    return np.maximum(np.where(same, distances, 0).max(1) - np.where(same, 99, distances).min(1) + 0.5, 0)


def torch_triplet(output, labels):
    distances = ((output[:, None] - output[None]).square().sum(2) + 0.01).sqrt()
    same = labels[:, None] == labels[None]
    return (distances.masked_fill(~same, 0).amax(1) - distances.masked_fill(same, 99).amin(1) + 0.5).relu().mean()


def log_softmax(x):
    x = x - x.max(axis=1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=1, keepdims=True))


def distillation(labels, outputs):
    classes, teacher = labels
    soft = np.exp(log_softmax(teacher / 2)) * (log_softmax(teacher / 2) - log_softmax(outputs / 2))
    return 2 * soft.sum(1) - 0.5 * np.take_along_axis(log_softmax(outputs), classes[:, None], 1)[:, 0]


def torch_distillation(output, classes, teacher):
    soft = F.kl_div((output / 2).log_softmax(1), (teacher / 2).softmax(1), reduction="batchmean")
    return 2 * soft + 0.5 * F.cross_entropy(output, classes)


@dataclass
class Script:
    """`reference` takes the output, the labels, and the sample weights if `fitting` has any."""

    making: dict
    labels: tuple
    reference: object
    fitting: dict = field(default_factory=dict)
    net: object = dense
    shape: tuple = (7,)
    optimizers: object = None


def of_entropy(labels, net=dense, shape=(7,), **options):
    theirs = {name: TENSOR if name == "weight" else value for name, value in options.items() if name != "axis"}
    return Script({"loss": CrossEntropy(**options)}, (labels,), lambda o, y: entropy(o, y, **theirs), {}, net, shape)


BALANCED = torch.tensor(N / 4 / np.bincount(CLASSES), dtype=torch.float32)
TWO = {"loss": {"kind": "cross_entropy", "box": "l1"}, "loss_weights": {"box": 5.0}}
GROUPS = {"2.*": mt.Adam(0.01), "0.bias": mt.SGD(0.3, weight_decay=0.1), "*": mt.SGD(0.05, momentum=0.9)}
SCRIPTS = {
    "ignored": Script({}, (SOME,), entropy),
    "other index": of_entropy(CLASSES, ignore_index=2),
    "smoothing": of_entropy(SOME, label_smoothing=0.2),
    "weight": of_entropy(SOME, weight=BY_CLASS),
    "all of those": of_entropy(TOKENS, pixels, (3, 5), axis=1, weight=BY_CLASS, label_smoothing=0.1),
    "positions": of_entropy(TOKENS, pixels, (3, 5)),
    "pos_weight": Script(
        {"loss": BinaryCrossEntropy(pos_weight=BY_CLASS)},
        (BITS,),
        lambda o, y: F.binary_cross_entropy_with_logits(o, y, pos_weight=TENSOR),
    ),
    "huber": Script({"loss": Huber(delta=0.7)}, (NUMBERS,), lambda o, y: F.huber_loss(o, y, delta=0.7)),
    "focal": Script({"loss": Focal()}, (BITS,), lambda o, y: sigmoid_focal_loss(o, y, reduction="mean")),
    "plain focal": Script(
        {"loss": Focal(gamma=0.5, alpha=None)}, (BITS,), lambda o, y: sigmoid_focal_loss(o, y, -1, 0.5, "mean")
    ),
    "dice": Script({"loss": dice}, (BITS,), lambda o, y: torch_dice(o, y).mean()),
    "pinball": Script({"loss": pinball}, (NUMBERS,), lambda o, y: torch.max(0.9 * (y - o), 0.1 * (o - y)).mean()),
    "contrastive": Script({"loss": contrastive, "labels": CLASSES[:1]}, (CLASSES % 2,), torch_contrastive),
    "triplet": Script({"loss": triplet, "labels": CLASSES[:1]}, (CLASSES,), torch_triplet),
    "distillation": Script(
        {"loss": distillation, "labels": (CLASSES[:1], NUMBERS[:1])}, (CLASSES, NUMBERS), torch_distillation
    ),
    "two outputs": Script(
        TWO, (CLASSES, NUMBERS), lambda o, c, y: entropy(o[1], c) + 5 * F.l1_loss(o[0], y), net=TwoHeads
    ),
    "two counts": Script(
        {"loss": {"kind": CrossEntropy(weight=BY_CLASS), "box": "cross_entropy"}, "loss_weights": {"box": 2.0}},
        (SOME, SOME[::-1].copy()),
        lambda o, a, b: entropy(o[1], a, weight=TENSOR) + 2 * entropy(o[0], b),
        net=TwoHeads,
    ),
    "two outputs, ignored and clipped": Script(
        TWO | {"clip_norm": 0.5},
        (SOME, NUMBERS),
        lambda o, c, y: entropy(o[1], c) + 5 * F.l1_loss(o[0], y),
        net=TwoHeads,
    ),
    "ignored and decayed": Script(
        {"optimizer": mt.Adam(0.01, weight_decay=0.3, decoupled=True)},
        (SOME,),
        entropy,
        optimizers=lambda net: [torch.optim.AdamW(net.parameters(), 0.01, weight_decay=0.3)],
    ),
    "two outputs, weighted": Script(
        TWO,
        (CLASSES, NUMBERS),
        lambda o, c, y, w: (w * (each_entropy(o[1], c) * TENSOR[c] + 5 * (o[0] - y).abs().mean(1))).mean(),
        {"sample_weight": WEIGHTS, "class_weight": dict(enumerate(BY_CLASS))},
        TwoHeads,
    ),
    "sample_weight": Script(
        {}, (CLASSES,), lambda o, y, w: (each_entropy(o, y) * w).mean(), {"sample_weight": WEIGHTS}
    ),
    "weighted dice": Script(
        {"loss": dice}, (BITS,), lambda o, y, w: (torch_dice(o, y) * w).mean(), {"sample_weight": WEIGHTS}
    ),
    "class_weight": Script(
        {}, (CLASSES,), lambda o, y: (each_entropy(o, y) * (1 + 8 * (y == 1))).mean(), {"class_weight": {1: 9}}
    ),
    "balanced": Script(
        {}, (CLASSES,), lambda o, y: (each_entropy(o, y) * BALANCED[y]).mean(), {"class_weight": "balanced"}
    ),
    "clipping": Script({"clip_norm": 0.35}, (CLASSES,), entropy),
    "groups": Script(
        {"optimizer": GROUPS, "clip_norm": 0.4},
        (CLASSES,),
        entropy,
        optimizers=lambda net: [
            torch.optim.Adam(net[2].parameters(), 0.01),
            torch.optim.SGD([net[0].bias], 0.3, weight_decay=0.1),
            torch.optim.SGD([net[0].weight], 0.05, momentum=0.9),
        ],
    ),
    "frozen statistics": Script({"freeze_statistics": True}, (TOKENS,), entropy, net=pixels, shape=(3, 5)),
    "feature cache": Script(
        {"trainable": "4.*", "loss": CrossEntropy(label_smoothing=0.1), "clip_norm": 0.2},
        (CLASSES,),
        lambda o, y, w: (F.cross_entropy(o, y, reduction="none", label_smoothing=0.1) * w).mean(),
        {"sample_weight": WEIGHTS},
        backbone,
        (3, 8, 8),
        lambda net: [torch.optim.SGD(net[4].parameters(), 0.1, momentum=0.9)],
    ),
}


def prepared(script, folder):
    torch.manual_seed(0)
    net, x = script.net(), torch.randn(N, *script.shape)
    for value in statistics(net).values():
        value += torch.rand_like(value)
    outputs = ["box", "kind"] if isinstance(net, TwoHeads) else ["y"]
    path = export(net, [x[:ROWS]], folder / "net.onnx", outputs=outputs)
    data = mt.make_trainable(path, batch_size=ROWS, **{"optimizer": mt.SGD(0.1, momentum=0.9), **script.making})
    with mt.TrainModel(data) as model:
        model.set_weights(statistics(net))
        model.save(folder / "net.ms")
    return net.train(not script.making.get("freeze_statistics")), x, folder / "net.ms"


def loss_of_outputs(script, outputs, first):
    """The loss of one batch that has the rows of successive steps."""
    if script.reference is torch_triplet and len(outputs) > 1:  # It looks across a step's rows.
        return sum(loss_of_outputs(script, [output], step) for step, output in enumerate(outputs, first)) / len(outputs)
    rows = slice(first * ROWS, (first + len(outputs)) * ROWS)
    weights = [WEIGHTS] * ("sample_weight" in script.fitting)
    joined = [*map(torch.cat, zip(*outputs, strict=True))] if isinstance(outputs[0], tuple) else torch.cat(outputs)
    return script.reference(joined, *(torch.tensor(array[rows]) for array in (*script.labels, *weights)))


def loss_of(script, net, x, step):
    return loss_of_outputs(script, [net(x[step * ROWS : (step + 1) * ROWS])], step)


def train_in_pytorch(script, net, x, accumulate):
    """Gives each epoch's loss. Only a batch norm sees the rows of each step apart."""
    optimizers = script.optimizers(net) if script.optimizers else [torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)]
    trained = [p for optimizer in optimizers for p in optimizer.param_groups[0]["params"]]
    losses = []
    for _ in range(EPOCHS):
        outputs = []
        for first in range(0, STEPS, accumulate):
            outputs += [net(rows) for rows in x.split(ROWS)[first : first + accumulate]]
            loss_of_outputs(script, outputs[first:], first).backward()
            nn.utils.clip_grad_norm_(trained, script.making.get("clip_norm", 1e9))
            for optimizer in optimizers:
                optimizer.step()
            net.zero_grad()
        losses.append(loss_of_outputs(script, outputs, 0))
    return torch.stack(losses)


def assert_same(model, net):
    for name, value in model.get_weights().items():
        assert_close(value, net.state_dict()[name], 1e-4, name)


class PowerCut(Exception):
    def on_batch_end(self, step, logs):
        if step == STEPS + 2:
            raise self


@pytest.mark.parametrize("resumed", [False, True], ids=["straight", "resumed"])
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("name", SCRIPTS)
def test_fit_follows_pytorch(name, accumulate, resumed, tmp_path):
    net, x, path = prepared(script := SCRIPTS[name], tmp_path)
    options = {"epochs": EPOCHS, "shuffle": False, "accumulate": accumulate, **script.fitting}
    if resumed:
        options |= {"checkpoint": tmp_path / "run.ckpt", "checkpoint_every": 2}
        with mt.TrainModel(path) as model, pytest.raises(PowerCut):
            model.fit(x.numpy(), *script.labels, callbacks=[PowerCut()], **options)
    with mt.TrainModel(path) as model:
        history = model.fit(x.numpy(), *script.labels, **options)
        assert_close(np.array(history["loss"]), train_in_pytorch(script, net, x, accumulate), 1e-4)
        assert_same(model, net)


@pytest.mark.parametrize("tune", [True, False])
@pytest.mark.parametrize(
    "name", ["all of those", "two counts", "two outputs, ignored and clipped", "ignored and decayed"]
)
def test_steps_that_are_left_over_make_a_whole_update(name, tune, tmp_path):
    net, x, path = prepared(script := SCRIPTS[name], tmp_path)
    with mt.TrainModel(path, tune=tune) as model:
        for _ in range(EPOCHS):
            model.set_virtual_batch(3)
            for rows in np.arange(N).reshape(STEPS, ROWS):
                model.step(x.numpy()[rows], *(labels[rows] for labels in script.labels))
        model.set_virtual_batch(1)
        train_in_pytorch(script, net, x, 3)
        assert_same(model, net)


@pytest.mark.parametrize("tune", [True, False])
@pytest.mark.parametrize(("samples", "batch_size"), [(1, 8), (2, 8), (4, 8), (3, 1)])
def test_few_samples_train_as_with_batch_norms_in_eval_mode(samples, batch_size, tune, tmp_path):
    torch.manual_seed(0)
    front = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()
    net = nn.Sequential(*front, nn.Linear(36, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 4))
    for value in statistics(net).values():
        value += torch.rand_like(value)
    x, path = torch.randn(samples, 2, 5, 5), export(net, [torch.randn(4, 2, 5, 5)], tmp_path / "net.onnx", dynamic=True)
    with mt.TrainModel(mt.make_trainable(path, batch_size=batch_size, optimizer=mt.SGD(0.1)), tune=tune) as model:
        model.set_weights(statistics(net))
        model.fit(x.numpy(), CLASSES[:samples], epochs=3, shuffle=False)
        optimizer = torch.optim.SGD(net.eval().parameters(), 0.1)
        for rows in torch.arange(samples).split(batch_size) * 3:
            optimizer.zero_grad()
            F.cross_entropy(net(x[rows]), torch.tensor(CLASSES)[rows]).backward()
            optimizer.step()
        assert_same(model, net)
        assert_close(model.predict(x.numpy()), net(x), 1e-4)


@pytest.mark.parametrize("name", [name for name, script in SCRIPTS.items() if "class_weight" not in script.fitting])
def test_gradients_and_their_update_follow_pytorch(name, tmp_path):
    net, x, path = prepared(script := SCRIPTS[name], tmp_path)
    probe, weights = copy.deepcopy(net), script.fitting.get("sample_weight")
    loss_of(script, probe, x, 0).backward()
    with mt.TrainModel(path) as model:
        for step in range(STEPS * EPOCHS):
            rows = slice(step % STEPS * ROWS, (step % STEPS + 1) * ROWS)
            batch, before = [array[rows] for array in (x.numpy(), *script.labels)], model.get_weights()
            gradients = model.gradients(*batch, sample_weight=None if weights is None else weights[rows])
            assert all(np.array_equal(before[key], value) for key, value in model.get_weights().items())
            for key, value in gradients.items() if not step else ():
                assert_close(value, probe.get_parameter(key).grad, 1e-4, key)
            model.apply_gradients(gradients)
        train_in_pytorch(script, net, x, 1)
        for key, value in model.get_weights(trainable=True).items():
            assert_close(value, net.get_parameter(key), 1e-4, key)


@pytest.mark.parametrize("name", [n for n, s in SCRIPTS.items() if "class_weight" not in s.fitting and n != "triplet"])
def test_evaluate_gives_the_loss_of_all_rows_at_once(name, tmp_path):
    net, x, path = prepared(script := SCRIPTS[name], tmp_path)
    weights = [WEIGHTS] * ("sample_weight" in script.fitting)
    features, *rest = (array[: N - 2] for array in (x.numpy(), *script.labels, *weights))
    wanted = script.reference(net.eval()(torch.tensor(features)), *map(torch.tensor, rest))
    with mt.TrainModel(path) as model:
        scores = model.evaluate(features, *rest[: len(script.labels)], sample_weight=rest[-1] if weights else None)
    assert scores["loss"] == pytest.approx(wanted.item(), rel=1e-5)


def test_each_output_is_reported_by_itself(tmp_path):
    net, x, path = prepared(SCRIPTS["two outputs"], tmp_path)
    (box, kind), labels = net(x), {"kind": CLASSES, "box": NUMBERS}
    wanted = {"kind_loss": entropy(kind, torch.tensor(CLASSES)), "box_loss": F.l1_loss(box, torch.tensor(NUMBERS))}
    with mt.TrainModel(path) as model:
        history = model.fit(x.numpy(), labels, schedule=0.0, validation_data=(x.numpy(), labels), metrics=["mae"])
    for key, value in wanted.items():
        assert history[key] + history[f"val_{key}"] == pytest.approx([value.item()] * 2, rel=1e-5)
    assert history["val_box_mae"] == pytest.approx([wanted["box_loss"].item()], rel=1e-5)
    assert history["val_kind_accuracy"] == [np.mean(kind.argmax(1).numpy() == CLASSES)]


def test_the_learning_rate_scales_every_optimizer(tmp_path):
    net, x, path = prepared(script := SCRIPTS["groups"], tmp_path)
    halved = copy.copy(script)

    def optimizers(net):
        for optimizer in (found := script.optimizers(net)):
            optimizer.param_groups[0]["lr"] /= 2
        return found

    halved.optimizers = optimizers
    with mt.TrainModel(path) as model:
        assert model.learning_rate == 0.01
        model.learning_rate = 0.005
        model.save(path)
    with mt.TrainModel(path) as model:
        model.fit(x.numpy(), CLASSES, epochs=EPOCHS, shuffle=False)
        train_in_pytorch(halved, net, x, 1)
        assert_same(model, net)
