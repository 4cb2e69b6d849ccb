"""What the controller sends to its ranks."""

import pickle

import numpy as np

from mindspeed_rl_port.packing.sample import Sample


def test_a_constant_target_travels_as_one_number():
    scored = np.arange(4096) % 2 == 0
    bare = Sample(3, np.arange(5), np.arange(4096), scored).with_targets(old=np.linspace(-1, 0, 2048))
    sample = bare.with_targets(weight=1 / 3, advantage=np.float64(-0.7), share=[0.1])
    assert len(pickle.dumps(sample)) - len(pickle.dumps(bare)) < 100
    copy = pickle.loads(pickle.dumps(sample))
    assert (copy.group, copy.length, list(copy.targets)) == (3, 4101, list(sample.targets))
    assert np.array_equal(copy.scored, scored)
    for name, target in sample.targets.items():
        np.testing.assert_array_equal(copy.targets[name], target, strict=True)


def test_a_sample_with_nothing_scored_travels_too():
    sample = Sample(0, np.arange(2), np.arange(2), np.zeros(2, bool)).with_targets(weight=1.0)
    assert pickle.loads(pickle.dumps(sample)).targets["weight"].shape == (0,)
