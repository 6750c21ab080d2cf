"""What the drop-in does around the bits: tensors, labels, counts and refusals."""

import copy
import math
import sys

import numpy as np
import pytest
import torch

import tiletwin as tw
import tiletwin.ttnn as ttnn

from support import assert_same_bits

TILES = {"layout": ttnn.TILE_LAYOUT}
ONE_CORE = {"compute_with_storage_grid_size": (1, 1), "per_core_M": 1, "per_core_N": 1}
BLOCKS = {**ONE_CORE, "out_subblock_h": 1, "out_subblock_w": 1}
SHARDED = ttnn.create_sharded_memory_config((64, 64), ttnn.CoreGrid(x=2, y=1), ttnn.ShardStrategy.HEIGHT)


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


@pytest.fixture
def put(device):
    return lambda x, *dtype, **keywords: ttnn.from_torch(x, *dtype, device=device, **TILES | keywords)


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        *[(torch.float32, ttnn.float32), (torch.float64, ttnn.float32), (torch.float16, ttnn.bfloat16)],
        *[(torch.bfloat16, ttnn.bfloat16), (torch.int32, ttnn.int32), (torch.int64, ttnn.uint32)],
    ],
)
def test_a_tensor_is_a_copy_both_ways(given, dtype):
    source = torch.arange(6).reshape(2, 3).to(given)
    x = ttnn.from_torch(source)
    source.zero_()
    ttnn.to_torch(x).zero_()
    assert (x.dtype, x.layout, x.device(), x.shape) == (dtype, ttnn.ROW_MAJOR_LAYOUT, None, [2, 3])
    assert ttnn.to_torch(x).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_the_host_rounds_as_pytorch_does():
    x = torch.randn(40, 50)
    assert torch.equal(ttnn.to_torch(ttnn.from_torch(x, ttnn.bfloat16)), x.bfloat16())
    assert ttnn.Tensor([1.0, 2.0], [1, 2], ttnn.bfloat16, ttnn.TILE_LAYOUT).padded_shape == (32, 32)


def test_padding_shares_a_blocks_exponent(put):
    x = torch.full((1, 4), 0.75)
    assert put(x, ttnn.bfloat4_b).to_list() == [[0.75] * 4]
    assert put(x, ttnn.bfloat4_b, pad_value=4.0).to_list() == [[1.0] * 4]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: ttnn.reshape(x, (6, -1)), lambda x: x.reshape(6, -1)),
        (lambda x: x.reshape(3, 2, 40, 50), lambda x: x.reshape(3, 2, 40, 50)),
        (lambda x: ttnn.permute(x, (3, 0, -2, 1)), lambda x: x.permute(3, 0, 2, 1)),
        (lambda x: ttnn.transpose(x, 1, -2), lambda x: x.transpose(1, 2)),
        (lambda x: ttnn.concat([x, x[:, :1]], 1), lambda x: torch.cat([x, x[:, :1]], 1)),
        (lambda x: ttnn.repeat(x, (1, 2, 1, 2)), lambda x: x.repeat(1, 2, 1, 2)),
        (lambda x: ttnn.squeeze(ttnn.unsqueeze(x, 1), 1), lambda x: x),
        (lambda x: ttnn.slice(x, (0, 1, 2, 3), (2, 2, 9, 50), (1, 1, 2, 3)), lambda x: x[:, 1:2, 2:9:2, 3::3]),
        *[(lambda x, i=i: x[i],) * 2 for i in (1, (..., -1), (0, ..., slice(5, -5)), (slice(None), 2, slice(32, 99)))],
        (lambda x: x.cpu().to(ttnn.ROW_MAJOR_LAYOUT).to(x.device()).to(ttnn.TILE_LAYOUT), lambda x: x),
    ],
)
def test_movement_as_in_pytorch(put, ours, theirs):
    x = drawn(2, 3, 40, 50)
    assert torch.equal(ttnn.to_torch(ours(put(x))), theirs(x))


def test_embedding(put):
    table, indices = drawn(50, 64), torch.tensor([[3, 49, 0], [7, 7, 1]])
    rows = ttnn.embedding(put(indices, ttnn.uint32, layout=ttnn.ROW_MAJOR_LAYOUT), put(table))
    assert rows.layout == ttnn.TILE_LAYOUT
    assert torch.equal(ttnn.to_torch(rows), table[indices])


def test_operators(put):
    a, b = put(torch.tensor([[6.0, -1.0]]).bfloat16()), put(torch.tensor([[2.0, 4.0]]).bfloat16())
    results = [a + b, a - b, a * b, a / b, 1 + a, 1 - a, np.float32(2) * a, a / 2, 8 / b, a > b]
    expected = [[8, 3], [4, -5], [12, -4], [3, -0.25], [7, 0], [-5, 2], [12, -2], [3, -0.5], [4, 2], [1, 0]]
    assert [x.to_list()[0] for x in results] == expected
    assert (a @ ttnn.transpose(b, 0, 1)).item() == 8


def test_writing_in_place_reaches_views_and_not_copies(put):
    x = put(torch.ones(64, 32).bfloat16())
    view, other, host = ttnn.reshape(x, (2, 32, 32)), ttnn.reshape(x, (32, 64)), x.cpu()
    assert ttnn.add_(x, 2) is x
    assert [set(y.to_numpy().ravel()) for y in (x, view, other, host)] == [{3}, {3}, {1}, {1}]
    wide = put(torch.zeros(64, 32))
    assert ttnn.multiply(x, x, output_tensor=wide) is wide
    assert (wide.dtype, set(wide.to_numpy().ravel())) == (ttnn.float32, {9})


ONE_OPERAND = [
    *("exp", "gelu", "tanh", "erf", "sigmoid", "sigmoid_accurate", "silu", "swish", "relu", "softplus", "square"),
    *(
        "glu",
        "reglu",
        "geglu",
        "swiglu",
        "softmax",
        "layer_norm",
        "rms_norm",
        "mean",
        "max",
        "mish",
        "hardswish",
        "elu",
    ),
]


@pytest.mark.parametrize("name", ONE_OPERAND)
def test_results_are_near_their_golden_functions(put, name):
    x, function = drawn(1, 1, 32, 64), getattr(ttnn, name)
    expected = ttnn.get_golden_function(function)(x.float(), device=None)
    torch.testing.assert_close(ttnn.to_torch(function(put(x)), torch.float32), expected, rtol=0.03, atol=0.03)


def test_correlation():
    x, y = drawn(500).float(), drawn(500).float() + drawn(500, seed=1)
    assert ttnn.pearson_correlation_coefficient(x, ttnn.from_torch(y)) == pytest.approx(
        torch.stack([x, y]).corrcoef()[0, 1]
    )
    assert [ttnn.pearson_correlation_coefficient(x, other) for other in (x, x * 0, x * math.nan)] == [1, 0, 0]
    assert ttnn.pearson_correlation_coefficient(x[:0], x[:0]) == 1


def test_a_bias_that_is_not_one_row_is_a_call_of_its_own(put):
    a, b, bias = put(drawn(64, 64)), put(drawn(64, 64, seed=1)), put(drawn(64, 64, seed=2))
    assert_same_bits(ttnn.linear(a, b, bias=bias, activation="silu").to_numpy(), ttnn.silu(a @ b + bias).to_numpy())


def test_attention_reads_the_masks_padding(put):
    q, hidden = put(drawn(1, 1, 40, 32)), torch.zeros(1, 1, 40, 40).bfloat16()
    expected = torch.nn.functional.scaled_dot_product_attention(*[ttnn.to_torch(q).float()] * 3, scale=0.05)
    attend = ttnn.transformer.scaled_dot_product_attention
    errors = [
        (ttnn.to_torch(attend(q, q, q, attn_mask=put(hidden, pad_value=pad), is_causal=False, scale=0.05)) - expected)
        .abs()
        .max()
        for pad in (-math.inf, 0)
    ]
    assert 2 * errors[0] < errors[1]


APPROXIMATE = {
    "true mish": lambda x: ttnn.mish(x),
    "sharded tensors are not": lambda x: ttnn.to_memory_config(x, SHARDED) @ x,
    "in L1": lambda x: ttnn.matmul(x, x, memory_config=ttnn.L1_MEMORY_CONFIG),
    "sharded tensors is not": lambda x: ttnn.softmax(ttnn.to_memory_config(x, SHARDED)),
    "use_welford": lambda x: ttnn.layer_norm(x, program_config=ttnn.LayerNormDefaultProgramConfig(use_welford=True)),
    "relu6 runs on the stored": lambda x: ttnn.linear(x, x, activation="relu6", core_grid=ttnn.CoreGrid(x=2, y=2)),
    "calls of their own": lambda x: ttnn.add(x, x, activations=[ttnn.UnaryOpType.RELU]),
    "32 by 32": lambda x: ttnn.exp(
        ttnn.from_torch(drawn(16, 32), device=x.device(), tile=ttnn.Tile((16, 32)), **TILES)
    ),
    "padding": lambda x: ttnn.typecast(x[:, :20], ttnn.bfloat8_b),
    "multiple of 32": lambda x: ttnn.transformer.scaled_dot_product_attention(*[x.reshape(1, 1, 256, 16)] * 3),
}


@pytest.mark.parametrize("reason", APPROXIMATE)
def test_a_label_is_counted_once_and_follows_the_values(device, put, reason):
    x = put(drawn(64, 64))
    later = ttnn.from_device(APPROXIMATE[reason](x))
    assert reason in " ".join(later.approximate)
    assert ttnn.exp(x).approximate == ()
    report = device.report()
    assert report.calls == {"exact": 1, "approximate": 1}
    assert reason in str(report)


def test_sharding_changes_nothing_where_the_kernel_is_the_same(put):
    x = put(drawn(64, 64))
    result = ttnn.add(ttnn.to_memory_config(x, SHARDED), x)
    assert (result.approximate, result.memory_config().shard_spec.shape) == ((), [32, 64])
    assert_same_bits(result.to_numpy(), (x + x).to_numpy())


def test_without_a_report_a_label_is_a_warning():
    x = ttnn.from_torch(drawn(32, 32), device=ttnn.open_device(chip="p150"), **TILES)
    with pytest.warns(ttnn.ApproximateWarning, match="mish") as caught:
        ttnn.mish(x)
    assert caught[0].filename == __file__


def test_overrides_pick_calls_by_their_caller():
    def mlp(x):
        return x @ x

    a = drawn(64, 64)
    with ttnn.emulate("n150", overrides={"matmul@mlp": "math_fidelity=LoFi", "exp": "cpu"}) as run:
        x = ttnn.from_torch(a, device=ttnn.open_device(), **TILES)
        changed, plain, true = mlp(x), x @ x, ttnn.exp(x)
    assert_same_bits(changed.to_numpy(), tw.matmul(a, a, device="n150:preset=ttnn,math_fidelity=LoFi").numpy())
    assert_same_bits(plain.to_numpy(), tw.matmul(a, a, device="n150:preset=ttnn").numpy())
    assert torch.equal(ttnn.to_torch(true), a.double().exp().bfloat16())
    assert (run.report().calls, run.report().ops["cpu"]) == ({"exact": 1, "approximate": 1}, {"exp": 1})


REFUSED = {
    "width of the first": lambda x: x @ x[:32],
    "tilized": lambda x: ttnn.untilize(x) @ x,
    "on the device": lambda x: ttnn.exp(x.cpu()),
    "ttnn tensors": lambda x: ttnn.exp(ttnn.to_torch(x)),
    "tensor or a number": lambda x: x + ttnn.to_torch(x),
    "broadcast": lambda x: x + x[:, :32],
    "cannot reshape": lambda x: ttnn.reshape(x, (5, 5)),
    "no dim 2": lambda x: ttnn.sum(x, 2),
    "deallocated": lambda x: ttnn.deallocate(x) or ttnn.exp(x),
    "must divide": lambda x: ttnn.matmul(
        x, x, program_config=ttnn.MatmulMultiCoreReuseProgramConfig(in0_block_w=3, **BLOCKS)
    ),
    "outside the table": lambda x: ttnn.embedding(ttnn.from_torch(torch.tensor([64]), device=x.device()), x),
    "needs TILE_LAYOUT": lambda x: ttnn.from_torch(drawn(4), ttnn.bfloat8_b, layout=ttnn.ROW_MAJOR_LAYOUT),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_calls_raise_what_ttnn_raises(device, put, message):
    with pytest.raises(RuntimeError, match=message) as caught:
        REFUSED[message](put(drawn(64, 64)))
    assert isinstance(caught.value, tw.InputError)
    assert device.report().calls == {"exact": 0, "approximate": 0}


@pytest.mark.parametrize(
    "code",
    [
        *("ttnn.conv2d", "ttnn.transformer.split_heads", "x.extract_shard", "x.device().reshape"),
        *("from ttnn import conv2d", "import ttnn.model_preprocessing", "ttnn.open_device(device_id=1)"),
        "ttnn.open_mesh_device(ttnn.MeshShape(1, 2))",
        "ttnn.transformer.scaled_dot_product_attention(x, x, x, sliding_window_size=8)",
        "ttnn.matmul(x, x, global_cb=1)",
        "ttnn.linear(x, x, activation='log1p')",
        "ttnn.matmul(x, x, compute_kernel_config=ttnn.WormholeComputeKernelConfig())",
        "ttnn.ones((2, 2), ttnn.int32, device=x.device()) + 1",
    ],
)
def test_anything_else_is_not_modelled(put, code):
    with pytest.raises((tw.NotModelledError, ImportError), match="not modelled"):
        exec(code, {"ttnn": ttnn, "x": put(drawn(32, 32))})


def test_emulate_lends_the_name_and_gives_it_back(monkeypatch):
    installed = object()
    monkeypatch.setitem(sys.modules, "ttnn", installed)
    with ttnn.emulate("p150"):
        import ttnn as imported
        from ttnn.device import Arch

        assert imported is ttnn
        assert (ttnn.open_device().arch(), ttnn.get_arch_name()) == (Arch.BLACKHOLE, "blackhole")
        assert copy.copy(ttnn.CONFIG).enable_fast_runtime_mode
    assert sys.modules["ttnn"] is installed
    assert "ttnn.device" not in sys.modules
    assert ttnn.open_device().core_grid == ttnn.CoreGrid(x=8, y=8)


@pytest.mark.parametrize("chip", ["h100", "n150:preset=herrera"])
def test_only_ttnns_chips_and_kernels(chip):
    with pytest.raises(tw.DeviceError, match="ttnn"):
        ttnn.open_device(chip=chip)


def test_cores_and_shards():
    cores = ttnn.num_cores_to_corerangeset(11, ttnn.CoreCoord(8, 4), row_wise=True)
    assert (cores.num_cores(), cores.bounding_box().grid_size()) == (11, (8, 2))
    assert ttnn.num_cores_to_corerangeset(11, ttnn.CoreCoord(8, 4)).bounding_box().grid_size() == (3, 4)
    shapes = [
        ttnn.create_sharded_memory_config(
            (2, 64, 256), ttnn.CoreGrid(x=4, y=2), ttnn.ShardStrategy.BLOCK, way
        ).shard_spec.shape
        for way in ttnn.ShardOrientation
    ]
    assert shapes == [[64, 64], [32, 128]]
