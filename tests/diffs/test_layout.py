import math

import numpy as np
import pytest

from labkit.diffs import layout
from labkit.engines.regions import take
from labkit.engines.state import Box, Span


def random_box(rng, shape):
    def runs(length):
        edges = sorted(rng.choice(length + 1, 4 if length > 3 and rng.random() < 0.3 else 2, replace=False))
        return tuple((int(a), int(b)) for a, b in zip(edges[::2], edges[1::2], strict=True))

    return Box(tuple(map(runs, shape)))


@pytest.mark.parametrize("seed", range(4))
def test_any_stretch_of_the_whole_is_one_stretch_of_a_share(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        shape = tuple(int(n) for n in rng.integers(1, 7, rng.integers(1, 4)))
        size = math.prod(shape)
        ends = sorted(int(n) for n in rng.integers(0, size + 1, 2))
        order = tuple(int(dim) for dim in rng.permutation(len(shape)))
        region = [random_box(rng, shape), Span(*ends), Span(*ends, order=order)][rng.integers(3)]
        held = np.sort(take(np.arange(size).reshape(shape), region).ravel())
        start, stop = sorted(int(n) for n in rng.integers(0, size + 1, 2))

        share = held[layout.before(region, shape, start) : layout.before(region, shape, stop)]

        assert share.tolist() == [at for at in held if start <= at < stop]
        assert np.arange(start, stop)[layout.places(region, shape, start, stop)].tolist() == share.tolist()
        assert np.flatnonzero(layout.holds(region, shape, np.arange(size))).tolist() == held.tolist()
