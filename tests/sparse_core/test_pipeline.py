"""The two steppers against each other, and against cycles worked out from the rules."""

import numpy as np
import pytest

from tiletwin.sparse_core import Config, simulate

ONE = [[1.0]]
MIXED = """
loop
next.live %r0; exit %r0
ld.shared.bitmaps %r1, [%r0]; ld.shared.a %r5, [%r0]; ld.shared.b %r9, [%r0]
mad.f32 %r12, %r16, %r20, %r24; mad.f32 %r13, %r12, %r17, %r21; hmma.sp %r14, %r18, %r22, %r26
mma %r5, %r9, %r1
"""


def random_config(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    schedulers = pick(1, 2, 3, 4, 4, 8)
    return Config(
        schedulers=schedulers,
        policy=pick("gto", "lrr"),
        sub_core=pick(True, False),
        fetch_width=pick(1, 2, 4, 16),
        instruction_buffer=pick(1, 2, 5),
        collector_units=schedulers * pick(1, 2, 8),
        collector_in_ports=pick(1, 2, 8),
        collector_out_ports=pick(1, 2, 8),
        register_banks=schedulers * pick(1, 2, 4, 8),
        register_ports=pick(1, 2, 3),
        writeback_width=pick(1, 2, 8),
        int_latency=pick(1, 4, 9),
        int_interval=pick(1, 2, 4),
        wmma_latency=pick(32, 100),
        wmma_interval=pick(32, 32, 64),
        shared_banks=pick(8, 32),
        shared_bytes=pick(9000, 20000, 98304),
        buffer_banks=pick(1, 4, 6, 8, 32),
        buffer_queue=pick(1, 2, 8, 64),
        buffer_map=pick("interleaved", "blocked"),
        omma_latency=pick(1, 4, 20),
        bomma_steps=pick(1, 2),
        skipped_issue=pick(False, False, True),
        tensor_units=pick(1, 1, 2, 3),
        omma_rows=pick(4, 8, 8, 16, 32),
        omma_columns=pick(8, 16, 16, 32),
    )


@pytest.mark.parametrize("seed", range(24))
def test_steppers_give_identical_counts(sparse, seed):
    rng = np.random.default_rng(seed)
    m, k, n = (128, 32, 128) if seed == 0 else rng.integers(1, (129, 49, 65))
    a, b = sparse((m, k), rng.choice([1, 0.6, 0.2, 0.002])), sparse((k, n), rng.choice([1, 0.5, 0.1]))
    options = {"config": random_config(rng) if seed else None, "kernel": MIXED if seed % 2 else None}
    plain, compiled = (simulate(a, b, stepper=stepper, **options) for stepper in ("plain", "compiled"))
    assert plain.as_dict() == compiled.as_dict()
    slots = compiled.limits["sm"] * compiled.config.schedulers
    assert compiled.instructions + sum(compiled.stalls.values()) == slots


def each(statement, config="", a=ONE, b=ONE, before=""):
    """The cycles that one more `statement` adds to a long run of them. `{}` counts through the registers."""
    kernels = (before + ";".join(statement.format(8 + i % 24) for i in range(count)) for count in (48, 96))
    short, long = (simulate(a, b, kernel=kernel, config=config).limits["sm"] for kernel in kernels)
    return (long - short) / 48


@pytest.mark.parametrize(
    ("statement", "config", "cycles"),
    [
        ("popc %r{}, %r0", "int_interval=3", 3),  # independent, so the unit's interval
        ("popc %r1, %r1", "int_latency=9", 12),  # three more to issue, collect and dispatch
        ("popc %r1, %r0", "int_latency=9", 12),  # the scoreboard blocks a second write too
        ("ld.shared %r{}, [%r0], 1024", "", 8),  # 32 banks of 4 bytes
        ("ld.shared %r{}, [%r0], 1024", "shared_banks=16", 16),
        ("ld.shared %r0, [%r0], 4", "shared_latency=30", 33),
        ("omma %r0, %r1, %r2, 0, 0, 0", "register_ports=1,collector_units=16", 1),  # three banks
        ("omma %r0, %r4, %r8, 0, 0, 0", "register_ports=1,collector_units=16", 3),  # one bank
        ("omma %r0, %r4, %r8, 0, 0, 0", "register_ports=1,sub_core=false", 1),  # three of all sixteen
        ("omma %r0, %r1, %r2, 0, 0, 0", "register_ports=1,collector_units=4", 2),  # one unit: read, then dispatch
        ("omma %r0, %r1, %r2, 0, 0, 0", "omma_rows=32,omma_columns=32", 8),  # 1,024 products on 128 multipliers
        ("omma %r0, %r1, %r2, 0, 0, 0", "omma_rows=32,omma_columns=32,tensor_units=4", 2),
        ("omma %r0, %r1, %r2, 0, 0, 0", "omma_rows=4,omma_columns=4,tensor_units=4", 1),  # one issue slot a cycle
        ("hmma.f16 %r{}, %r1, %r2", "", 4),
        ("hmma.f16 %r{}, %r1, %r2", "tensor_units=2", 2),
    ],
)
def test_rates(statement, config, cycles):
    assert each(statement, config) == cycles


def test_units_work_side_by_side():
    assert each("popc %r{}, %r0; omma %r1, %r2, %r3, 0, 0, 0") == 2


@pytest.mark.parametrize(
    ("rows", "config", "cycles"),
    [
        (range(8), "buffer_banks=8", 1),
        (range(0, 32, 4), "buffer_banks=8", 4),
        (range(0, 32, 4), "buffer_banks=8,buffer_map=blocked", 1),
        (range(8), "buffer_banks=1", 8),
    ],
)
def test_the_fullest_bank_of_the_buffer_sets_the_rate(rows, config, cycles):
    a = np.zeros((32, 1))
    a[rows] = 1
    before = "ld.shared.bitmaps %r1, [%r0]; bomma.k1 %r4, %r1, 0;"
    assert each("omma %r2, %r3, %r4, 0, 0, 0", config, a=a, before=before) == cycles


def test_the_buffers_collector_overlaps_conflicts(sparse):
    a, b = sparse((128, 256), 0.5), sparse((256, 128), 0.5)
    shallow, deep = (simulate(a, b, config=Config(buffer_queue=depth)) for depth in (1, 8))
    assert deep.cycles < 0.85 * shallow.cycles
    assert max(shallow.stalls, key=shallow.stalls.get) == "accumulation_buffer"
    assert simulate(np.ones((32, 16)), np.ones((16, 32)), config="buffer_banks=8").buffer_conflicts == 0


def test_memory_limits_a_very_sparse_product():
    a = np.zeros((1024, 256), np.float32)
    run = simulate(a, a.T)
    assert run.limits["sm"] < run.cycles == run.limits["dram"] == pytest.approx(1024 * 1024 * 4 / 769, abs=2)


def test_operands_that_outgrow_l2_are_read_again():
    a = np.ones((512, 64), np.float32)
    fitting, spilling = (simulate(a, a.T, config=Config(sms=4, l2_bytes=size)).limits["dram"] for size in (2**20, 1))
    operands = 2 * (a.size * 2 + a.size / 8)  # values and bitmaps; 4x4 blocks on 2x2 SMs read them twice
    assert spilling - fitting == pytest.approx(operands / 769, abs=1)


def test_blocks_queue_for_the_sms():
    a = np.ones((384, 32), np.float32)
    assert simulate(a, a.T, config="sms=4").limits["sm"] == 3 * simulate(a, a.T, config="sms=9").limits["sm"]
