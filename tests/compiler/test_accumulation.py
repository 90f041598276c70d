"""Accumulation where steps differ in more than their labels. The reference is one step on all the samples."""

import numpy as np
import pytest
from support import assert_same_weights
from test_keras_recipes import X, Y, edited, options_of
from tiny_decoder import LONGEST, WEIGHTS, batch, decoder

import mslite_train as mt


def test_an_activitys_penalty_stays_a_mean_over_the_samples(tmp_path):
    def with_penalty(config):
        options_of(config, "dense")["activity_regularizer"] = {"class_name": "L2", "config": {"l2": 0.5}}

    path, labels = edited(tmp_path, with_penalty, "3.99.0"), np.where(np.arange(4) == 0, -100, Y[:4])
    small, large = (
        mt.TrainModel(mt.make_trainable(path, batch_size=rows, optimizer=mt.SGD(0.1), freeze_statistics=True))
        for rows in (2, 4)
    )
    small.fit(X[:4], labels, epochs=2, accumulate=2, shuffle=False)
    large.fit(X[:4], labels, epochs=2, shuffle=False)
    assert_same_weights(small.get_weights(), large.get_weights(), 1e-5)


@pytest.mark.parametrize("weighted", [False, True])
def test_steps_of_several_lengths_weigh_as_their_tokens_do(weighted):
    def opened(rows, **options):
        shapes = {"input_ids": (rows, LONGEST)}
        options |= {"optimizer": mt.SGD(0.5), "batch_size": rows, "input_shapes": shapes}
        return mt.TrainModel(mt.make_trainable(decoder().SerializeToString(), **options))

    classes = opened(4).outputs[0].shape[-1]
    loss = mt.losses.CrossEntropy(weight=np.linspace(0.1, 3, classes) if weighted else None)
    small, large, batches = opened(4, loss=loss), opened(8, loss=loss), [batch(3), batch(LONGEST)]
    small.fit(batches, accumulate=2)
    ends = (0, 0), (0, LONGEST - 3)
    padded = [np.pad(array, ends, constant_values=fill) for array, fill in zip(batches[0], (0, 0, -100), strict=True)]
    large.step(*map(np.concatenate, zip(padded, batches[1], strict=True)))
    assert_same_weights(small.get_weights(), large.get_weights(), 1e-5)
    assert not all(np.allclose(value, WEIGHTS[name]) for name, value in large.get_weights().items())
