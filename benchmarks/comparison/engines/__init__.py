"""The engines. Each module has a `Trainer(net, work, threads, **options)`, and may have `prepare(net, work, folder)`.

`Trainer.arrange(x, y)` puts a batch in the form that the engine likes best, and is not timed. `Trainer.step` takes
that and returns the loss before the update.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Engine:
    """`peer_python` is for one that runs in the peers' environment, and `prepares` for one with files of its own."""

    name: str
    title: str
    module: str
    distribution: str
    peer_python: bool = False
    prepares: bool = False
    has_momentum: bool = True
    threads: tuple[int, ...] = (1, 2)
    environment: dict[str, str] = field(default_factory=dict)
    image_formats: tuple[str, ...] = ()
    options: dict[str, str] = field(default_factory=dict)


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
# Those that compute in float32.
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
