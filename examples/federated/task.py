"""Write the model and an uneven split of real data into a folder: python task.py FOLDER [CLIENTS]

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI).
"""

import sys
from pathlib import Path

import numpy as np
from onnx import numpy_helper, parser
from sklearn.datasets import load_digits

import mslite_train as mt

TEST_SAMPLES = 450


def make_model(rng):
    """Return a training model of a small, untrained dense net."""
    net = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 13]>
        net (float[1, 64] pixels) => (float[1, 10] scores) {
            hidden = Gemm<transB = 1>(pixels, hidden_weight, hidden_bias)
            active = Relu(hidden)
            scores = Gemm<transB = 1>(active, head_weight, head_bias)
        }
    """)
    for layer, shape in (("hidden", (128, 64)), ("head", (10, 128))):
        outputs, inputs = shape
        weight = rng.normal(0, inputs**-0.5, shape).astype(np.float32)
        bias = np.zeros(outputs, np.float32)
        net.graph.initializer.append(numpy_helper.from_array(weight, f"{layer}_weight"))
        net.graph.initializer.append(numpy_helper.from_array(bias, f"{layer}_bias"))
    return mt.make_trainable(net.SerializeToString(), optimizer=mt.SGD(0.05, momentum=0.9), batch_size=16)


def prepare(folder, clients=3):
    """Write net_train.ms, the server's test.npz, and a client-N.npz for each client."""
    rng = np.random.RandomState(0)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "net_train.ms").write_bytes(make_model(rng))
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype(np.float32)
    test, train = np.split(rng.permutation(len(x)), [TEST_SAMPLES])
    np.savez(folder / "test.npz", x=x[test], y=y[test])
    # Each digit is dealt out in its own proportions, so a client has much of some and little or none of others.
    shares = rng.dirichlet(np.full(clients, 0.3), size=10)
    owners = np.array([rng.choice(clients, p=shares[digit]) for digit in y[train]])
    for client in range(clients):
        indices = train[owners == client]
        np.savez(folder / f"client-{client}.npz", x=x[indices], y=y[indices])


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    prepare(Path(sys.argv[1]), *map(int, sys.argv[2:]))
