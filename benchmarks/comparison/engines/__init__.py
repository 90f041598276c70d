"""The engines. Each module has a `Trainer(net, work, threads, **options)`, and may have `prepare(net, work, folder)`.

`Trainer.arrange(x, y)` puts a batch in the form that the engine likes best, and is not timed. `Trainer.step` takes
that and returns the loss before the update.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Engine:
    """A training framework in one configuration."""

    name: str
    title: str
    module: str  # The module of this package that has its Trainer.
    distribution: str  # Its name for pip.
    peer_python: bool = False  # Whether it runs in the second environment, that of --peer-python.
    prepares: bool = False  # Whether its module has `prepare`, which writes files of its own.
    has_momentum: bool = True
    threads: tuple[int, ...] = (1, 2)
    environment: dict[str, str] = field(default_factory=dict)
    image_formats: tuple[str, ...] = ()  # The memory formats to try, for a net that takes images.
    options: dict[str, str] = field(default_factory=dict)  # More arguments for its Trainer.


OURS = Engine("ours", "mslite-train", "mslite", "mslite-train", environment={"MSLITE_TUNE": "1"})
UNTUNED = Engine("untuned", "Tuning off", "mslite", "mslite-train", threads=(1,), environment={"MSLITE_TUNE": "0"})
PYTORCH = Engine("pytorch", "PyTorch", "pytorch", "torch", image_formats=("contiguous_format", "channels_last"))
# These two take only the faster image format, since each compilation takes up to minutes.
COMPILED = Engine(
    "compile", "`torch.compile`", "pytorch", "torch", image_formats=("channels_last",), options={"mode": "compile"}
)
BFLOAT16 = Engine(
    "bfloat16", "bfloat16", "pytorch", "torch", image_formats=("channels_last",), options={"mode": "bfloat16"}
)
# The other frameworks that compute in float32, as this package does.
PEERS = (
    PYTORCH,
    COMPILED,
    Engine(
        "onnxruntime",
        "ONNX Runtime",
        "onnx_runtime",
        "onnxruntime-training-cpu",
        peer_python=True,
        prepares=True,
        has_momentum=False,
    ),
    Engine("mnn", "MNN", "mnn", "MNN", peer_python=True, prepares=True),
    Engine("executorch", "ExecuTorch", "executorch", "executorch", prepares=True, threads=(1,)),
)
ENGINES = {engine.name: engine for engine in (OURS, UNTUNED, *PEERS, BFLOAT16)}
