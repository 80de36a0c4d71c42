import numpy as np
import torch
from scipy import stats

from torchkrl.streams import Streams


def test_a_replica_depends_on_the_seed_and_its_index_alone():
    few, many = Streams.seeded(5, 2), Streams.seeded(5, 9)
    assert torch.equal(few.uniform("a", 3, 4), many.uniform("a", 3, 6)[:2, :4])
    assert torch.equal(many[7].uniform("a", 7, 4)[0], many.uniform("a", np.arange(9), 4)[7])


def test_neighbouring_streams_are_uniform_and_unrelated():
    draws = [
        row
        for seed in (0, 1)
        for purpose in "ab"
        for counter in (0, 1)
        for row in Streams.seeded(seed, 2).uniform(purpose, counter, 5000).numpy()
    ]
    assert np.abs(np.corrcoef(draws) - np.eye(16)).max() < 0.06
    assert len(np.unique(draws)) == 16 * 5000
    assert stats.kstest(np.ravel(draws), "uniform").pvalue > 0.01
    assert stats.kstest(Streams.seeded(0, 5000).normal("a", 0), "norm").pvalue > 0.01
