import subprocess
import sys

import numpy as np
import pytest

from labkit.engines import Box, Span, regions

WHOLE = np.arange(24).reshape(4, 3, 2)
ROWS = Box((((0, 1), (2, 4)), ((1, 3),), ((0, 2),)))


@pytest.mark.parametrize(
    ("region", "expected"),
    [
        (Span(5, 17), WHOLE.ravel()[5:17]),
        (Span(24, 24), WHOLE.ravel()[:0]),
        (Span(2, 9, order=(0, 2, 1)), WHOLE.transpose(0, 2, 1).ravel()[2:9]),
        (Span(3, 10, within=ROWS), WHOLE[[0, 2, 3], 1:3].ravel()[3:10]),
        (ROWS, WHOLE[[0, 2, 3], 1:3]),
        (Box((((0, 0),), ((0, 3),), ((0, 2),))), WHOLE[:0]),
        (regions.whole(WHOLE.shape), WHOLE),
    ],
)
def test_every_way_to_address_a_region_agrees(region, expected):
    assert regions.numel(region) == expected.size
    np.testing.assert_array_equal(regions.take(WHOLE, region), expected)
    np.testing.assert_array_equal(WHOLE[regions.index(region, WHOLE.shape)], expected)
    inside = regions.contains(region, WHOLE.shape, list(np.indices(WHOLE.shape)))
    np.testing.assert_array_equal(inside, np.isin(WHOLE, expected))
    for order in "CF":
        rebuilt = np.full(WHOLE.shape, -1, order=order)
        regions.place(rebuilt, region, expected)
        np.testing.assert_array_equal(rebuilt, np.where(inside, WHOLE, -1))


@pytest.mark.parametrize("region", [Span(0, 1), Box(())])
def test_a_scalar_can_be_placed(region):
    scalar = np.zeros(())
    regions.place(scalar, region, np.array([3.0]))
    assert scalar == 3 and regions.take(scalar, region) == 3


def test_a_local_tensor_of_the_wrong_size_is_refused():
    with pytest.raises(ValueError, match="from_local"):
        regions.place(np.zeros(4), Span(0, 2), np.zeros(3))


def test_terms_combine_as_their_reduction():
    terms = [np.array([3.0]), np.array([4.0])]
    assert [regions.combine(how, terms)[0] for how in ("sum", "avg", "max", "norm 2")] == [7, 3.5, 4, 5]
    with pytest.raises(ValueError, match="Replicate"):
        regions.combine("band", terms)


def test_plain_data_needs_neither_torch_nor_matplotlib():
    code = "import sys, labkit.shards; assert not {'torch', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
