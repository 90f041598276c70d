"""Small nets that have every layer between them, for Keras 3 or 2, and the comparison of their training."""

import numpy as np

import mslite_train as mt

ROWS, STEPS, RATE, CLASSES = 8, 10, 0.05, 4
TOKENS = "tokens"


def nets(keras):
    """By name: the inputs' shapes, and a function of the inputs."""
    k, is_3 = keras.layers, keras.__name__ == "keras"

    def chain(shape, *layers):
        def apply(x):
            for layer in layers:
                x = layer(x)
            return x

        return [shape], apply

    def each(*layers):
        return lambda *x: k.Concatenate()([k.Flatten()(layer(x[0] if len(x) == 1 else list(x))) for layer in layers])

    def merges(a, b):
        a, b = k.Dense(4)(a), k.Dense(4)(b)
        kinds = k.Add(), k.Subtract(), k.Multiply(), k.Average(), k.Maximum(), k.Minimum(), k.Concatenate(axis=1)
        return each(*kinds, k.Dot(2), k.Dot((1, 1), normalize=True))(a, b)

    def nested(x):
        shared, start = k.Dense(5, "tanh"), keras.Input((5,))
        inner = keras.Sequential([keras.Input((5,)), k.Dense(5, name="same"), k.BatchNormalization(), k.Dense(5)])
        pair = keras.Model(
            start, [k.Dense(5, name="same" if is_3 else "other")(start), k.Dense(5, trainable=False)(inner(start))]
        )
        a, b = pair(shared(shared(x)))
        return k.Add()([a, *pair(b)])

    def states(x):
        _, hidden, memory = k.LSTM(3, return_state=True)(x)
        y, *ends = k.Bidirectional(k.GRU(3, return_state=True), "sum")(x, initial_state=[hidden, memory])
        return k.Concatenate()([y, *ends, k.LSTM(3, go_backwards=True)(x, initial_state=[hidden, memory])])

    def encoder(tokens):
        x = k.Embedding(9, 8, mask_zero=True)(tokens)
        x = k.LayerNormalization()(k.Add()([x, k.MultiHeadAttention(2, 3)(x, x)]))
        return k.GlobalAveragePooling1D()(k.Add()([x, k.Dense(8)(k.Dense(6, "gelu")(x))]))

    def attention(a, b):
        y, scores = k.MultiHeadAttention(2, 3, 5, output_shape=(2, 3))(a, b, return_attention_scores=True)
        causal = k.MultiHeadAttention(1, 4, use_bias=False)(a, a, use_causal_mask=True)
        cross = k.MultiHeadAttention(2, 2)(a, k.Cropping1D(1)(b))
        return k.Concatenate()([k.Flatten()(part) for part in (y, scores, causal, cross)])

    def branches(tokens):
        x = k.Embedding(9, 4, mask_zero=True)(tokens)
        return each(k.GRU(3), lambda x: k.GlobalAveragePooling1D()(k.MultiHeadAttention(2, 2)(x, x)), k.LSTM(2))(x)

    def arithmetic(x):
        y = k.Dense(4)(x)
        y = (y + 3.0) * y[:, ::-1] / 2 - y[:, :1, ...]
        return keras.ops.mean(keras.ops.concatenate([keras.ops.tanh(y), y**2], -1), 1) if is_3 else y

    def adapted(**options):
        layer = k.Normalization(**options)
        layer.adapt(np.random.default_rng(0).normal(3, 5, (20, 6)).astype(np.float32))
        return layer

    names = "relu relu6 elu selu gelu sigmoid hard_sigmoid tanh softplus softsign swish mish softmax exponential"
    activations = [
        k.Activation(name) for name in names.split() + ["hard_swish", "leaky_relu"] * is_3 if is_3 or name != "relu6"
    ]
    activations += k.ReLU(2), k.ReLU(2, 0.1, 0.5), k.LeakyReLU(), k.ELU(0.7), k.PReLU(), k.PReLU(shared_axes=[1])
    image, signal, l1, l2 = (9, 8, 3), (11, 3), keras.regularizers.L1(0.01), keras.regularizers.L2(0.02)
    return {
        "dense": chain((6,), k.Dense(7, "relu"), k.Dense(5, use_bias=False)),
        "einsum": chain(
            (3, 4),
            k.EinsumDense("abc,cde->abde", (3, 2, 3), "tanh", "de"),
            k.EinsumDense("...x,xy->...y", 2, bias_axes="y"),
        ),
        "conv2d": chain(image, k.Conv2D(6, 3, 2, "same", activation="relu"), k.Conv2D(4, (2, 3), groups=2)),
        "dilated": chain(image, k.Conv2D(4, 3, padding="same", dilation_rate=2), k.DepthwiseConv2D(2, dilation_rate=3)),
        "depthwise": chain(image, k.DepthwiseConv2D(3, 2, "same", 2), k.SeparableConv2D(4, 2, depth_multiplier=2)),
        "transposed": (
            [(3, 4, 2)],
            each(*(k.Conv2DTranspose(2, n, s, p) for n, s in ((3, 2), (2, 3), (4, 1)) for p in ("same", "valid"))),
        ),
        "transposed 1d": (
            [signal],
            each(
                k.Conv1DTranspose(2, 3, 2, "same"),
                k.Conv1DTranspose(2, 3),
                k.Conv1DTranspose(1, 3, 2, "same", output_padding=1),
            ),
        ),
        "conv1d": chain(
            signal,
            k.Conv1D(4, 3, 2, "same", activation="tanh"),
            k.DepthwiseConv1D(2, depth_multiplier=2),
            k.SeparableConv1D(3, 2),
        ),
        "causal": chain(signal, k.Conv1D(4, 3, padding="causal", dilation_rate=2), k.Conv1D(2, 2, dilation_rate=3)),
        "conv3d": chain((4, 5, 3, 2), k.Conv3D(3, 2, padding="same"), k.AveragePooling3D(2)),
        "pools": (
            [image],
            lambda x: each(
                k.MaxPooling2D(3, 2, "same"),
                k.AveragePooling2D(3, 2, "same"),
                k.AveragePooling2D(2),
                k.GlobalMaxPooling2D(),
                k.GlobalAveragePooling2D(keepdims=True),
            )(k.Conv2D(3, 1)(x)),
        ),
        "pools 1d": (
            [signal],
            lambda x: each(
                k.MaxPooling1D(), k.AveragePooling1D(4, 3, "same"), k.GlobalMaxPooling1D(), k.GlobalAveragePooling1D()
            )(k.Conv1D(3, 2)(x)),
        ),
        "batch norm": chain(
            image,
            k.Conv2D(4, 3),
            k.BatchNormalization(momentum=0.7),
            k.GlobalAveragePooling2D(),
            k.BatchNormalization(momentum=0.5, scale=False),
            k.Dense(3),
            k.BatchNormalization(trainable=False),
        ),
        "norms": (
            [(5, 3)],
            lambda x: each(
                k.LayerNormalization(),
                k.LayerNormalization([1, 2], center=False),
                k.GroupNormalization(2),
                k.GroupNormalization(-1),
                k.UnitNormalization(),
                k.BatchNormalization(1),
                *([k.RMSNormalization()] if is_3 else []),
            )(k.Dense(4)(x)),
        ),
        "activations": ([(3, 2)], lambda x: each(*activations, k.Softmax(1))(k.Dense(3)(x))),
        "merges": ([(3, 2), (3, 5)], merges),
        "reshaping": chain(
            (6,),
            k.Dense(6),
            k.RepeatVector(4),
            k.Permute((2, 1)),
            k.Reshape((3, -1, 2)),
            k.ZeroPadding2D(((1, 0), (2, 1))),
            k.Cropping2D(((0, 1), (1, 2))),
            k.UpSampling2D((2, 3)),
            k.UpSampling2D(2, interpolation="bilinear"),
            k.AveragePooling2D(3),
        ),
        "reshaping 1d": chain(signal, k.Dense(2), k.Cropping1D((1, 2)), k.UpSampling1D(2), k.ZeroPadding1D((2, 1))),
        "embedding": chain(TOKENS, k.Embedding(9, 4), k.GlobalAveragePooling1D()),
        "simple rnn": chain(signal, k.SimpleRNN(4, return_sequences=True), k.SimpleRNN(3)),
        "lstm": chain(signal, k.LSTM(4, return_sequences=True), k.LSTM(3)),
        "gru": chain(signal, k.GRU(4, return_sequences=True), k.GRU(3, reset_after=False)),
        "bidirectional": chain(signal, k.Bidirectional(k.LSTM(3, return_sequences=True)), k.Bidirectional(k.GRU(2))),
        "cell": chain(signal, k.RNN(k.GRUCell(3, use_bias=False))),
        "states": ([signal], states),
        "masked": chain(
            TOKENS,
            k.Embedding(9, 4, mask_zero=True),
            k.Bidirectional(k.LSTM(3, return_sequences=True)),
            k.TimeDistributed(k.Dense(3)),
            k.GRU(3, return_sequences=True),
            k.SimpleRNN(3),
        ),
        "time distributed": chain((3, 5, 4, 2), k.TimeDistributed(k.Conv2D(2, 3)), k.TimeDistributed(k.Flatten())),
        "encoder": ([TOKENS], encoder),
        "masked branches": ([TOKENS], branches),
        "masked chain": chain(
            TOKENS,
            k.Embedding(9, 4, mask_zero=True),
            k.GRU(3, return_sequences=True),
            k.Dense(3),
            k.LSTM(3, return_sequences=True, go_backwards=True),
            k.GlobalAveragePooling1D(),
        ),
        "attention": ([(5, 4), (5, 6)], attention),
        "preprocessing": chain(
            (6,), k.Rescaling(0.5, 1), adapted(), k.Normalization(mean=1.0, variance=4.0), k.Dense(3, "tanh")
        ),
        "regularizers": chain(
            image,
            k.Conv2D(2, 3, kernel_regularizer=l2, bias_regularizer=l1),
            k.DepthwiseConv2D(2, depthwise_regularizer=l2),
            k.Dense(3, kernel_regularizer=keras.regularizers.L1L2(0.01, 0.03)),
        ),
        "activity": chain((6,), k.Dense(5, activity_regularizer=l1), k.Dense(3), k.ActivityRegularization(l2=0.02)),
        "nested": ([(5,)], nested),
        "arithmetic": ([(3, 2)], arithmetic),
    }


def build(keras, name, rows=None):
    """With biases that are not zero, as after some training."""
    keras.utils.set_random_seed(0)
    shapes, apply = nets(keras)[name]
    inputs = [keras.Input((6,) if shape == TOKENS else shape, rows, name=f"x{at}") for at, shape in enumerate(shapes)]
    y = keras.layers.Dense(CLASSES, "softmax", name="last")(keras.layers.Flatten()(apply(*inputs)))
    net, random = keras.Model(inputs if inputs[1:] else inputs[0], y), np.random.default_rng(0)
    for weight in net.trainable_weights:
        weight.assign_add(random.normal(0, 0.1, weight.shape).astype(np.float32))
    return net, lambda rows=ROWS: [sample(random, shape, rows) for shape in shapes]


def sample(random, shape, rows):
    if shape != TOKENS:
        return random.normal(size=(rows, *shape)).astype(np.float32)
    return np.float32(random.integers(1, 9, (rows, 6)) * (np.arange(6) < random.integers(1, 7, (rows, 1))))


def predict(net, x):
    return np.asarray(net(x if x[1:] else x[0], training=False))


def follow(keras, net, model, inputs, rate=RATE, steps=STEPS):
    """The largest difference between the losses."""
    net.compile(keras.optimizers.SGD(rate), "sparse_categorical_crossentropy", run_eagerly=True)
    gaps, rows = [], model.batch_size
    for step in range(steps):
        x, y = inputs(rows), (np.arange(rows) + step) % CLASSES
        net.reset_metrics()
        gaps.append(abs(model.step(*x, y) - net.train_on_batch(x if x[1:] else x[0], y)))
    return max(gaps)


def trainable(source, rate=RATE, **options):
    return mt.TrainModel(mt.make_trainable(source, optimizer=mt.SGD(rate), **{"batch_size": ROWS} | options), threads=1)
