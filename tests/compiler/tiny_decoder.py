"""A one-layer decoder with an open length, also with a cache as Optimum exports it, and its loss by ONNX Runtime."""

import numpy as np
from onnx import helper
from onnx_text import model, weights

WORDS, WIDTH, LONGEST = 1100, 32, 12
WEIGHTS = weights(
    embed=(WORDS, WIDTH), places=(16, WIDTH), q=(WIDTH, WIDTH), k=(WIDTH, WIDTH), v=(WIDTH, WIDTH), head=(WIDTH, WORDS)
)
_NUMBERS = {"zero": 0, "one": 1, "first": [1], "far": -1e9, "scale": 0.1, "nothing": 0.0}
_TEXT = "int64[batch, length] input_ids, int64[batch, {}] attention_mask"
_PAST = ", float[batch, past, 32] past_key_values_0_key, float[batch, past, 32] past_key_values_0_value"
_LOGITS = f"float[batch, length, {WORDS}] logits"
_PRESENT = ", float[batch, total, 32] present_0_key, float[batch, total, 32] present_0_value"
_BODY = """
    shape = Shape (input_ids)
    length = Gather (shape, one)
    steps = Range (zero, length, one)
    words = Gather (embed, input_ids)
    where = Gather (places, steps)
    x = Add (words, where)
    queries = MatMul (x, q)
    keys = MatMul (x, k)
    values = MatMul (x, v)
    present_0_key = Concat <axis = 1> ({0}keys)
    present_0_value = Concat <axis = 1> ({1}values)
    turned = Transpose <perm = [0, 2, 1]> (present_0_key)
    products = MatMul (queries, turned)
    scores = Mul (products, scale)
    column = Unsqueeze (steps, first)
    causal = LessOrEqual (steps, column)
    real = Cast <to = 9> (attention_mask)
    spread = Unsqueeze (real, first)
    allowed = And (causal, spread)
    penalty = Where (allowed, nothing, far)
    masked = Add (scores, penalty)
    chances = Softmax (masked)
    mixed = MatMul (chances, present_0_value)
    total = Add (x, mixed)
    squashed = Tanh (total)
    logits = MatMul (squashed, head)
"""


def decoder(constants=WEIGHTS, cache=False):
    if not cache:
        return model(_TEXT.format("length"), _BODY.format("", ""), constants | _NUMBERS, _LOGITS)
    body = _BODY.format("past_key_values_0_key, ", "past_key_values_0_value, ")
    return model(_TEXT.format("total") + _PAST, body, constants | _NUMBERS, _LOGITS + _PRESENT)


def merged_decoder():
    """Both kinds in the branches of one node."""
    net, branches = decoder(cache=True), {}
    for name, own in {"then_branch": decoder(cache=True), "else_branch": decoder()}.items():
        branches[name] = helper.make_graph(own.graph.node, name, [], net.graph.output)
    del net.graph.node[:]
    net.graph.node.append(helper.make_node("If", ["use_cache_branch"], [y.name for y in net.graph.output], **branches))
    net.graph.input.append(helper.make_tensor_value_info("use_cache_branch", 9, [1]))
    return net


def batch(length, rows=4, seed=0):
    random = np.random.default_rng([length, seed])
    tokens, targets = random.integers(WORDS, size=(2, rows, length))
    mask = np.int64(np.arange(length) < random.integers((length + 1) // 2, length + 1, (rows, 1)))
    return tokens, mask, np.where(mask, targets, -100)


def logits_of(constants, tokens, mask):
    import onnxruntime  # The tests on Arm do without it.

    session = onnxruntime.InferenceSession(decoder({name: constants[name] for name in WEIGHTS}).SerializeToString())
    return session.run(None, {"input_ids": tokens, "attention_mask": mask})[0]


def loss_of(constants, tokens, mask, labels):
    logits = logits_of(constants, tokens, mask).astype(np.float64)[labels >= 0]
    return np.mean(np.logaddexp.reduce(logits, 1) - logits[np.arange(len(logits)), labels[labels >= 0]])
