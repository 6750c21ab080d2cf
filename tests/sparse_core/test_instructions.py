from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import tiletwin as tw
from tiletwin.sparse_core import lower, parse, simulate
from tiletwin.sparse_core._data_path import _integer
from tiletwin.sparse_core._isa import OPCODES, Action, Instruction

LOADS = "ld.shared.bitmaps %r1, [%r0]; ld.shared.a %r2, [%r0]; ld.shared.b %r3, [%r0]\n"


@pytest.mark.parametrize("name", OPCODES)
def test_each_instruction_round_trips_at_its_limits(name):
    instruction = Instruction(name, tuple(kind.limit - 1 for kind in OPCODES[name].operands))
    assert parse(str(instruction)).instructions == (instruction,)


def test_text_as_people_type_it():
    typed = "// a title\r\n\r\n\tLD.Shared.A  %R2 ,[ %r0 ] ;; @%p0[3] & %p2[19]\tand %r1,%r1,0xFF // why; not\r\n"
    assert str(parse(typed)) == "ld.shared.a %r2, [%r0];\n@%p0[3]&%p2[19] and %r1, %r1, 255;"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ommma %r1", "Did you mean omma"),
        ("popc %r1", "popc %r0, %r0"),
        ("popc %r48, %r0", "%r0 to %r47, not '%r48'"),
        ("setp.gt %r0, %r0, 1", "%p0 to %p7"),
        ("bomma.k2 %r47, %r0, 0", "%r0 to %r46"),
        ("omma %r1, %r2, %r3, 0, 4, 0", "0 to 3"),
        ("@%p8[0] popc %r1, %r1", "A guard is"),
        ("@%p0 popc %r1, %r1", "A guard is"),
        ("@%p0[0] mma %r1, %r2, %r3", "takes no guard"),
        ("mma %r1, %r2, %r40", "keeps %r39"),
        ("loop; popc %r1, %r1", "outlasts"),
    ],
)
def test_errors_give_the_line(text, message):
    with pytest.raises(tw.InputError, match=f"^Line 3: .*{message}"):
        simulate([[1]], [[1]], kernel=f"next %r0\n\n{text}")


@settings(max_examples=200, deadline=None, database=None)
@given(st.lists(st.sampled_from([*OPCODES, *" ,;\n@&[]²", "%r", "%p", "0", "7", "0x", "9" * 30, "//"])).map("".join))
def test_any_text_is_read_or_refused(text):
    try:
        kernel = parse(text)
    except tw.InputError:
        return
    assert parse(str(kernel)) == kernel


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("mma %r2, %r3, %r1", {"popc": 1, "setp.gt": 4, "bomma.k2": 8, "omma": 128}),
        ("mma.dense.f32 %r8, %r2, %r3", {"hmma.f32": 16}),
        ("mma.dense.f16 %r8, %r2, %r3", {"hmma.f16": 8}),
        ("mma.sp %r8, %r2, %r3, %r1", {"hmma.sp": 8}),
    ],
)
def test_lowering(text, counts):
    lowered = lower(text)
    assert Counter(instruction.name for instruction in lowered.instructions) == counts
    assert parse(str(lowered)) == lowered


def test_the_latency_of_mma_follows_the_bitmaps(sparse):
    runs = [
        simulate(sparse((32, 16), d), sparse((16, 32), d), kernel=LOADS + "mma %r2, %r3, %r1") for d in (1, 0.6, 0.2)
    ]
    assert runs[0].cycles > runs[1].cycles > runs[2].cycles
    assert all(run.correct for run in runs)


def test_a_kernel_that_leaves_out_an_ohmma_is_found_wrong(sparse):
    whole = str(lower(LOADS + "mma %r2, %r3, %r1"))
    a, b = sparse((32, 16), 1), sparse((16, 32), 1)
    assert simulate(a, b, kernel=whole).correct
    assert not simulate(a, b, kernel=whole.rpartition("\n")[0]).correct


@pytest.mark.parametrize(
    ("setup", "value"),
    [
        ("add %r9, %r9, 0xffffffff; add %r9, %r9, 7", 6),
        ("add %r9, %r9, 0xf0f; and %r9, %r9, 0xff0; shr %r9, %r9, 4", 0xF0),
        ("add %r9, %r9, 0x80000101; popc %r9, %r9", 3),
        ("add %r9, %r9, 0x40400000; mad.f32 %r9, %r9, %r9, %r9", int(np.float32(3 * 3 + 3).view(np.uint32))),
    ],
)
def test_arithmetic_steers_predicates(setup, value):
    for threshold, ommas in ((value - 1, 1), (value, 0)):
        kernel = f"{setup}; setp.gt %p0, %r9, {threshold}; @%p0[31] omma %r2, %r3, %r4, 0, 0, 0"
        assert simulate([[1]], [[1]], kernel=kernel).ommas == ommas


def test_integer_instructions_never_pass_through_a_float():
    """A float past 2**32 happens to wrap with AVX2, and saturates with AVX-512 and on Arm."""
    total = _integer(Action.ADD.value, np.uint32(0xFFFFFFFF), 7)
    assert (type(total), total) == (int, 2**32 + 6)


def test_a_kernel_may_issue_nothing():
    assert simulate([[0]], [[0]], kernel="@%p0[0] popc %r1, %r1").instructions == 0
