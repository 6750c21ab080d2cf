"""The backend's tiles, against the public layout and NumPy's strides."""

import pytest
from numpy.lib.stride_tricks import as_strided

import tiletwin as tw
from tiletwin.ggml._library import ElementType
from tiletwin.ggml._memory import Tiles
from tiletwin.ggml._tensors import View

from support import assert_same_bits

SHAPE = (1, 2, 37, 70)
WHOLE = View(SHAPE, (0, 37 * 70, 70, 1), 0)
VIEWS = [
    View((1, 2, 70, 37), (0, 37 * 70, 1, 70), 0),
    View((1, 1, 5, 1000), (0, 0, 1000, 1), 13),
    View((2, 3, 9, 7), (37 * 70, 20, 140, 2), 75),
]


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("view", VIEWS)
def test_views_of_tiles_are_those_of_rows(dtype, view):
    store, x = Tiles(SHAPE, ElementType("F32", 1, 4, None), dtype == "bf16"), tw.testing.random(SHAPE, seed=1)
    store.write(WHOLE, x)
    x = tw.cast(x, dtype)
    assert store.memory.tobytes() == tw.tiles.to_bytes(x, dtype)

    window = as_strided(x.ravel()[view.offset :], view.shape, [4 * stride for stride in view.strides])
    assert_same_bits(store.read(view), window)
    new = tw.testing.random(view.shape, seed=2)
    store.write(view, new)
    window[...] = tw.cast(new, dtype)
    assert store.get(0, x.nbytes).tobytes() == x.tobytes()
