"""Count the Arm instructions of a training step and of one prediction, and print them beside the peers' as Markdown.

Run `python -m arm.counts` in this folder's parent, with the emulated Python that ../shared/arm/setup makes.
The exit status is 1 if one of our counts is 5% above the one in counts.json.
"""

import argparse
import json
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from count import instructions

import mslite_train as mt

HERE = Path(__file__).parent
RECORD = HERE / "counts.json"
BATCH = 8
LEARNING_RATE = 1e-3
MAX_GROWTH = 1.05


def load_net(path):
    """Return the bytes of the ONNX model at `path` with random weights, and a batch of inputs and labels."""
    rng = np.random.default_rng(0)
    model = onnx.load(path)
    variances = {node.input[4] for node in model.graph.node if node.op_type == "BatchNormalization"}
    for weight in model.graph.initializer:
        if not weight.raw_data:
            values = rng.uniform(-0.1, 0.1, tuple(weight.dims)) + (weight.name in variances)
            weight.raw_data = values.astype(np.float32).tobytes()
    shape = [axis.dim_value for axis in model.graph.input[0].type.tensor_type.shape.dim]
    return (
        model.SerializeToString(),
        rng.standard_normal((BATCH, *shape[1:]), np.float32),
        np.arange(BATCH, dtype=np.int32),
    )


def count_ours(path):
    model, x, labels = load_net(path)
    trainable = mt.make_trainable(model, optimizer=mt.Adam(LEARNING_RATE), batch_size=BATCH)
    with mt.TrainModel(trainable, threads=1) as trainer, mt.Model(mt.convert(model), threads=1) as predictor:
        return {
            "step": instructions(partial(trainer.step, x, labels)),
            "sample": instructions(partial(predictor.predict, x[:1])),
        }


def count_pytorch(name, x, labels, memory_format):
    import torch
    from arm.nets import NETS

    build, _ = NETS[name]
    net = build().to(memory_format=memory_format)
    inputs, targets = torch.from_numpy(x).to(memory_format=memory_format), torch.from_numpy(labels).long()
    optimizer = torch.optim.Adam(net.parameters(), LEARNING_RATE, fused=True)

    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(inputs), targets).backward()
        optimizer.step()

    return instructions(step)


def count_peers(path):
    """Count PyTorch's step, in the better of its memory formats, and ONNX Runtime's prediction."""
    import onnxruntime
    import torch

    model, x, labels = load_net(path)
    formats = [torch.contiguous_format, torch.channels_last] if x.ndim == 4 else [torch.contiguous_format]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    return {
        "step": min(count_pytorch(path.stem, x, labels, memory_format) for memory_format in formats),
        "sample": instructions(partial(session.run, None, {"x": x[:1]})),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", action="store_true", help="count the peers too, in place of reading their records")
    parser.add_argument("--record", action="store_true", help="write the counts to counts.json")
    options = parser.parse_args()
    records = json.loads(RECORD.read_text())
    cpu = os.environ.get("ARM_CPU", "cortex-a72")
    grown = []
    print(f"| Millions on {cpu} | Step | PyTorch | Ratio | One sample | ONNX Runtime | Ratio |\n{'|---' * 7}|")
    for path in sorted(HERE.glob("*.onnx")):
        record = records[cpu].setdefault(path.stem, {})
        ours = count_ours(path)
        if options.peers:
            record["peers"] = count_peers(path)
        if options.record:
            record["ours"] = ours
        cells = [path.stem]
        for task, count in ours.items():
            peer_count, recorded = record["peers"][task], record["ours"][task]
            cells += f"{count / 1e6:.3g}", f"{peer_count / 1e6:.3g}", f"{count / peer_count:.2f}"
            if count > MAX_GROWTH * recorded:
                grown.append(f"The {task} of {path.stem} takes {count:,} instructions, and {recorded:,} are recorded.")
        print(f"| {' | '.join(cells)} |", flush=True)
    if options.record:
        RECORD.write_text(json.dumps(records, indent=2) + "\n")
    if grown:
        sys.exit("\n".join([*grown, "If that is intended, run `.ci/aarch64 --record`."]))


if __name__ == "__main__":
    main()
