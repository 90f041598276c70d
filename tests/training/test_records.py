"""The JSON records of a checkpoint."""

import json
import math

import numpy as np
import pytest

from mslite_train.formats.checkpoint.base_record import WeightSummary, decode_base, encode_base
from mslite_train.formats.checkpoint.records import EpochLog, RunIdentity, RunRecord, decode_record, encode_record


def test_numbers_that_json_lacks_come_back():
    identity = RunIdentity("data", starts={"digest": {"output": [math.nan, -math.inf]}})
    record = RunRecord(2**64 - 1, identity, loss_sum=np.float64(0.5), callback_states={"Best/0": {"loss": math.inf}})
    loaded = decode_record(json.loads(encode_record(record)), EpochLog())
    np.testing.assert_array_equal(loaded.identity.starts["digest"]["output"], [math.nan, -math.inf])
    assert loaded.callback_states == record.callback_states
    assert (loaded.shuffle_seed, loaded.loss_sum) == (2**64 - 1, 0.5)
    base = {"mask": WeightSummary([2], 7, 0.0, [0.0, -math.inf])}
    assert decode_base(encode_base(base)) == base


@pytest.mark.parametrize("change", [{"steps": "3"}, {"masks": [1]}, {"origin": {}}, {"unknown": 1}])
def test_a_record_with_other_fields_is_refused(change):
    with pytest.raises(ValueError, match="damaged"):
        decode_record(json.loads(encode_record(RunRecord(0))) | change, EpochLog())
