"""The well-known nets, written from their papers with the parameter names that are customary."""

import torch
from torch import nn


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 10))


def lenet():
    return nn.Sequential(
        nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10),
    )  # fmt: skip


def sensor():
    return nn.Sequential(
        nn.Conv1d(6, 16, 5, padding=2), nn.BatchNorm1d(16), nn.ReLU(), nn.MaxPool1d(2),
        nn.Conv1d(16, 32, 3, stride=2, dilation=2), nn.BatchNorm1d(32), nn.ReLU(), nn.AdaptiveAvgPool1d(1),
        nn.Flatten(), nn.Linear(32, 10),
    )  # fmt: skip


def unit(inputs, outputs, size=1, stride=1, groups=1, activation=nn.Identity):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1, _ = unit(inputs, outputs, 3, stride)
        self.conv2, self.bn2, _ = unit(outputs, outputs, 3)
        self.downsample = unit(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self, classes=10):
        super().__init__()
        self.conv1, self.bn1, _ = unit(3, 64, 7, 2)
        for number, (inputs, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
            blocks = BasicBlock(inputs, width, width // inputs), BasicBlock(width, width, 1)
            self.add_module(f"layer{number}", nn.Sequential(*blocks))
        self.fc = nn.Linear(512, classes)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


class Excite(nn.Sequential):
    def __init__(self, width):
        narrow = (width // 4 + 7) // 8 * 8
        layers = nn.Conv2d(width, narrow, 1), nn.ReLU(), nn.Conv2d(narrow, width, 1), nn.Hardsigmoid()
        super().__init__(nn.AdaptiveAvgPool2d(1), *layers)

    def forward(self, x):
        return x * super().forward(x)


class Inverted(nn.Sequential):
    def __init__(self, inputs, wide, outputs, size, stride, activation, excite=False):
        super().__init__(
            unit(inputs, wide, activation=activation) if wide != inputs else nn.Identity(),
            unit(wide, wide, size, stride, wide, activation),
            Excite(wide) if excite else nn.Identity(),
            unit(wide, outputs),
        )
        self.residual = stride == 1 and inputs == outputs

    def forward(self, x):
        return x + super().forward(x) if self.residual else super().forward(x)


def mobilenet_v2():
    layers, inputs = [unit(3, 32, 3, 2, activation=nn.ReLU6)], 32
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    for factor, outputs, count, stride in stages:
        for block in range(count):
            layers.append(Inverted(inputs, inputs * factor, outputs, 3, 1 if block else stride, nn.ReLU6))
            inputs = outputs
    last = unit(320, 1280, activation=nn.ReLU6)
    return nn.Sequential(*layers, last, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 10))


def mobilenet_v3_small():
    relu, swish = nn.ReLU, nn.Hardswish
    blocks = [
        (16, 16, 16, 3, 2, relu, True), (16, 72, 24, 3, 2, relu), (24, 88, 24, 3, 1, relu),
        (24, 96, 40, 5, 2, swish, True), *[(40, 240, 40, 5, 1, swish, True)] * 2, (40, 120, 48, 5, 1, swish, True),
        (48, 144, 48, 5, 1, swish, True), (48, 288, 96, 5, 2, swish, True), *[(96, 576, 96, 5, 1, swish, True)] * 2,
    ]  # fmt: skip
    return nn.Sequential(
        unit(3, 16, 3, 2, activation=swish), *(Inverted(*block) for block in blocks), unit(96, 576, activation=swish),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(576, 1024), swish(), nn.Linear(1024, 10),
    )  # fmt: skip


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.position = nn.Embedding(50, 32), nn.Parameter(torch.randn(1, 12, 32))
        layer = nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True)
        self.encoder, self.fc = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.Linear(32, 10)

    def forward(self, tokens):
        return self.fc(self.encoder(self.embedding(tokens) + self.position).mean(1))


class MaskedTransformer(Transformer):
    def forward(self, tokens):
        padding = (tokens < 10) & (torch.arange(12) > 0)
        future = torch.ones(12, 12, dtype=torch.bool).triu(1)
        hidden = self.encoder(self.embedding(tokens) + self.position, future, padding, is_causal=True)
        return self.fc(hidden.masked_fill(padding[..., None], 0).sum(1) / (~padding).sum(1, keepdim=True))


class VisionTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 24, 4, 4), nn.Parameter(torch.randn(1, 1, 24))
        self.norm, self.qkv, self.fc = nn.LayerNorm(24), nn.Linear(24, 72, bias=False), nn.Linear(24, 10)
        self.register_buffer("mean", torch.rand(3, 1, 1))

    def forward(self, x):
        x = self.patches(x - self.mean).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)
        q, k, v = self.qkv(self.norm(x)).view(x.shape[0], -1, 3, 2, 12).permute(2, 0, 3, 1, 4).unbind(0)
        x = x + nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape)
        return self.fc(nn.functional.gelu(x)[:, 0]).log_softmax(1)


class Siamese(nn.Module):
    """Calls one tower twice, with a fresh norm in it, and ties two layers."""

    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(nn.Linear(8, 10), nn.LayerNorm(10), nn.SiLU())
        self.first, self.second, self.norm = nn.Linear(10, 10), nn.Linear(10, 10), nn.LayerNorm(10)
        self.second.weight = self.first.weight
        nn.init.zeros_(self.first.bias)
        nn.init.zeros_(self.second.bias)

    def forward(self, x):
        left, right = x.chunk(2, 1)
        return self.second(self.norm(self.first(self.tower(left) * self.tower(right))))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, batch_first=True, bidirectional=True)
        self.gru, self.fc = nn.GRU(12, 7, batch_first=True), nn.Linear(7, 10)

    def forward(self, x):
        return self.fc(self.gru(self.lstm(x)[0])[1][-1])


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = unit(3, 8, 3, activation=nn.ReLU), unit(8, 16, 3, activation=nn.ReLU)
        self.up, self.last = nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(16, 10, 3, padding=1)

    def forward(self, x):
        skip = self.first(x)
        return self.last(torch.cat([skip, self.up(self.second(nn.functional.max_pool2d(skip, 2)))], 1))


class Bert(nn.Module):
    """A small one of a class of transformers, which gives its first output alone."""

    def __init__(self, kind, **options):
        super().__init__()
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
        rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        self.net = kind(kind.config_class(vocab_size=50, num_labels=10, **sizes, **rates), **options)

    def forward(self, tokens, mask):
        return self.net(tokens, mask)[0]


# Each with the shape of one row, which holds tokens if it has one axis of 12.
NETS = {
    "mlp": (mlp, (8, 8)),
    "lenet": (lenet, (1, 28, 28)),
    "sensor": (sensor, (6, 64)),
    "resnet18": (ResNet18, (3, 64, 64)),
    "mobilenet_v2": (mobilenet_v2, (3, 64, 64)),
    "mobilenet_v3_small": (mobilenet_v3_small, (3, 64, 64)),
    "transformer": (Transformer, (12,)),
    "masked_transformer": (MaskedTransformer, (12,)),
    "vision_transformer": (VisionTransformer, (3, 8, 12)),
    "recurrent": (Recurrent, (5, 4)),
    "siamese": (Siamese, (16,)),
}
