"""Draws docs/benchmark.svg from the training table in docs/performance.md. It needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
NETS = [
    "LeNet",
    "MobileNetV2",
    "ResNet-18",
    "EfficientNet-B0",
    "ConvNeXt-atto",
    "Transformer",
    "ViT-tiny",
    "LSTM",
    "GRU",
]
PEERS = ["PyTorch", "ONNX Runtime"]

section = (DOCS / "performance.md").read_text().partition("## Training\n")[2].partition("\n#")[0]
header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if "|" in line)
times = {row[0]: dict(zip(header, row, strict=True)) for row in rows}
gains = [min(float(times[net][peer]) for peer in PEERS) / float(times[net]["mslite-train"]) for net in NETS]

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
figure, axes = plt.subplots(figsize=(7, 2.9), layout="constrained")
axes.bar_label(axes.barh(NETS, gains, color="#2a6f97"), fmt="%.1f", padding=3)
axes.axvline(1, color="#c1121f")
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
axes.set_xlabel("Training speed over the faster of PyTorch and ONNX Runtime")
figure.savefig(DOCS / "benchmark.svg", metadata={"Date": None, "Creator": None})
