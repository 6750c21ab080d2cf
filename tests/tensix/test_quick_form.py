"""The quick form of MVMUL against the general one, which test_plain_model.py holds against the plain model."""

from itertools import product

import numpy as np
import pytest

from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import BF16, FP16, FP32, TF32
from tiletwin._units.panels import PANEL
from tiletwin._units.tensix import convert
from tiletwin._units.tensix.eltwise import _DecodeSource
from tiletwin._units.tensix.matrix_unit import MatrixUnit, Schedule
from tiletwin._units.tensix.mvmul import multiply

from support import FLAVOURS, assert_same_words, awkward

WORMHOLE_FP32 = MatrixUnit(FP32, renormalisation_fault=True)
QUICK = [(BF16, Schedule(MatrixUnit(BF16))), (BF16, Schedule(WORMHOLE_FP32))]
SLOW = [
    (TF32, Schedule(MatrixUnit(BF16))),
    (TF32, Schedule(MatrixUnit(BF16, range(3)), scalars_are_srca=True)),
    (TF32, Schedule(WORMHOLE_FP32, step=16)),
    (BF16, Schedule(MatrixUnit(BF16, range(1)))),
    (BF16, Schedule(MatrixUnit(FP32, range(2)), scalars_are_srca=True)),
    (BF16, Schedule(MatrixUnit(BF16, range(3, 4)))),
    (FP16, Schedule(MatrixUnit(FP16, fp16_sources=True))),
    (FP16, Schedule(MatrixUnit(FP32, fp16_sources=True))),
]
every_schedule = pytest.mark.parametrize(
    ("fmt", "schedule"), [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)]
)


def words(x, fmt):
    return convert.words(x.astype(np.float16)) if fmt == FP16 else x.astype(np.float32)


def check(schedule, fmt, a, b, c):
    """Operands are (row, k), (panel, k, PANEL) and (row, column). A float64 operand takes the general form."""
    a, b, actual = words(a, fmt)[None], words(b, fmt)[None], words(c, schedule.unit.dst)[None]
    expected = actual.copy()
    multiply(schedule, _DecodeSource(fmt == FP16).apply(np.float64, a), b, expected)
    multiply(schedule, *((x.view(np.uint32) >> 16).astype(np.uint16) if fmt == BF16 else x for x in (a, b)), actual)
    assert_same_words(actual, expected)


@every_schedule
@pytest.mark.parametrize("rows", [1, 2, 3, 70])
def test_rows_of_every_kind_side_by_side(fmt, schedule, rows):
    rng = np.random.default_rng(rows)
    for depth in (32, 96) * (1 + 8 // rows):
        a = np.stack([awkward(rng, depth, fmt, kind) for kind in rng.choice(FLAVOURS, rows)])
        b = np.stack([awkward(rng, (depth, PANEL), fmt, kind) for kind in FLAVOURS])
        kinds = rng.choice([*FLAVOURS, *["normal"] * 9], (rows, len(b)))
        c = np.block([[awkward(rng, PANEL, schedule.unit.dst, kind) for kind in row] for row in kinds])
        check(schedule, fmt, a, b, c)


@every_schedule
def test_every_size_of_products_and_dst(fmt, schedule):
    """This crosses each limit of the first try and of the shifted one, with zeros to expose what Dst keeps."""
    rng = np.random.default_rng(1)
    sizes = 2.0 ** np.arange(fmt.emin - 2, fmt.emax + 2)[:, None]
    for size_of_b in 2.0 ** np.linspace(fmt.emin + 3, fmt.emax - 2, 9).round():
        a = awkward(rng, (len(sizes), 64), fmt, "normal") * sizes * (rng.random((len(sizes), 8)) < 0.7).repeat(8, 1)
        b = awkward(rng, (2, 64, PANEL), fmt, "normal") * size_of_b
        c = rng.standard_normal((len(sizes), 2 * PANEL)) * np.c_[sizes * size_of_b, rng.permutation(sizes)].repeat(
            PANEL, 1
        )
        check(schedule, fmt, cast(a, fmt), cast(b, fmt), cast(c, schedule.unit.dst))


@every_schedule
def test_large_terms_at_every_distance_below_dst(fmt, schedule):
    rng = np.random.default_rng(2)
    a, b = rng.uniform(1, 2, (400, 64)) * rng.choice([-1, 1], (400, 1)), rng.uniform(1, 2, (8, 64, PANEL))
    a *= 2.0 ** -rng.integers(0, rng.integers(1, 5, (400, 1)), a.shape)
    c = rng.uniform(-2, 2, (400, 8 * PANEL)) * 2.0 ** rng.choice(range(-4, 30), (400, 8 * PANEL))
    check(schedule, fmt, cast(a, fmt), cast(b, fmt), cast(c, schedule.unit.dst, saturate=True))


@every_schedule
def test_a_term_just_beside_a_tie(fmt, schedule):
    """A term's two roundings differ from one only where it is a place or two below a tie, 14 or 15 bits down."""
    eight, sixteen = ([1] * 6, [1.5] * 4 + [1] * 2), ([1.75] * 4 + [1.25] * 2, [1.75] * 4 + [1.5] * 2)
    for scalars, lanes in (eight, sixteen):
        # The second group brings the sum to where a 16-bit Dst shows one place more or less.
        cases = list(product((1, -1), range(-3, 4), range(-8, 9), range(12, 16)))
        a, b = np.zeros((len(cases), 32)), np.zeros((1, 32, PANEL))
        a[:, :9] = [
            [*np.multiply(sign, scalars), off / 1024, 0, more * 2.0 ** (gap - 10)] for sign, off, more, gap in cases
        ]
        b[0, :9] = np.c_[[*lanes, 1, 0, 1]]
        c = np.outer([2.0**gap for *_, gap in cases], np.resize([1.25, -1.25, 1, -1], PANEL))
        check(schedule, fmt, a, b, c)


@pytest.mark.parametrize("rows", [1, 5])
def test_more_of_k_than_is_staged_at_a_time(rows):
    rng, (fmt, schedule) = np.random.default_rng(3), QUICK[0]
    a, b = (awkward(rng, shape, fmt, "normal") for shape in ((rows, 4160), (2, 4160, PANEL)))
    a[0, 4000] = -np.inf
    check(schedule, fmt, a, b, np.zeros((rows, 2 * PANEL)))
