import ml_dtypes
import numpy as np
import pytest
import torch

import tiletwin as tw

from support import assert_same_bits

N150, H100, HERRERA = "n150:dtype=bf16,math_fidelity=HiFi2", "h100:dtype=bf16", "p150:preset=herrera,dtype=bf16"
A, B = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((64, 256), (256, 96)))


@pytest.mark.parametrize(
    ("believed", "really"),
    [
        (N150, {"math_fidelity": "LoFi"}),
        (N150, {"math_fidelity": "HiFi4", "fp32_dest_acc_en": True, "out_dtype": "bf16"}),
        (N150, {"in0_block_w": 2, "packer_l1_acc": True, "math_fidelity": "HiFi3"}),
        (N150, {"swap_operands": True}),
        (N150, {"dtype": "bf16/bfp8_b", "math_fidelity": "LoFi", "out_dtype": "bfp8_b"}),
        (H100, {"split_k": 3}),
        (f"{H100},out_dtype=bf16", {"split_k": 4, "partial_dtype": "bf16"}),
        (H100, {"out_dtype": "bf16"}),
        ("h100:dtype=tf32", {"input_rounding": "nearest", "split_k": 2}),
        ("h100:dtype=e4m3", {"promote_every": 128}),
        ("h100:dtype=e4m3", {"instruction": "mma.sync"}),
        ("a100:dtype=fp16", {"accumulate": "fp16"}),
    ],
)
def test_other_settings_are_found(believed, really):
    dump = tw.matmul(A, B, device=believed, **really)
    found = tw.diagnose("matmul", A, B, observed=dump, device=believed)
    assert found.verdict == "other_settings"
    for device in found.matches:
        assert_same_bits(tw.matmul(A, B, device=device), dump)
    assert any(really.items() <= device.settings.items() for device in found.matches)


def test_every_setting_that_matches_is_listed():
    a, b = tw.cast(A, "e4m3"), tw.cast(B, "e4m3")  # three fraction bits fit the first phase
    found = tw.diagnose("matmul", a, b, observed=tw.matmul(a, b, device=N150), device=N150)
    assert found.verdict == "exact"
    assert {device.math_fidelity for device in found.matches} == {"LoFi", "HiFi2", "HiFi3", "HiFi4"}


def test_other_settings_of_a_program():
    dump = tw.softmax(A, device="n150:dtype=bf16,math_approx_mode=true,math_fidelity=HiFi2")
    found = tw.diagnose("softmax", A, observed=dump, device="n150:dtype=bf16")
    assert (found.verdict, found.device.math_approx_mode, found.device.math_fidelity) == (
        "other_settings",
        True,
        "HiFi2",
    )


def faces(y):
    return y.reshape(2, 2, 16, 3, 2, 16)


def spoil(index, change):
    def plant(y, device):
        y[index] = change(y[index])
        return y

    return plant


def with_k(order):
    return lambda y, device: tw.matmul(A[:, order], B[order], device=device)


@pytest.mark.parametrize("device", [N150, H100])
@pytest.mark.parametrize(
    ("plant", "extent", "where", "pattern"),
    [
        (spoil((5, 70), lambda x: x * 1.02), "element", "[5, 70]", None),
        (spoil(9, np.zeros_like), "row", "row 9", "zeros"),
        (spoil((slice(None), 33), lambda x: x + 4), "column", "column 33", None),
        (spoil(np.s_[48:, 32:48], np.transpose), "face", "face 2 of tile (1, 1)", "faces transposed"),
        (spoil(np.s_[:32, 64:], np.negative), "tile", "tile (0, 2)", None),
        (lambda y, _: faces(y).swapaxes(1, 4).reshape(y.shape), "everywhere", "", "faces swapped"),
        (lambda y, _: tw.tiles.tilize(y).reshape(y.shape), "everywhere", "", "output left tiled"),
        (with_k(np.r_[:64, 96:256]), "everywhere", "k 64 to 95", "K block lost"),
        (with_k(np.r_[:256, 224:256]), "everywhere", "k 224 to 255", "K block counted twice"),
    ],
)
def test_planted_faults_are_located_and_named(device, plant, extent, where, pattern):
    found = tw.diagnose("matmul", A, B, observed=plant(tw.matmul(A, B, device=device), device), device=device)
    assert (found.verdict, found.fault.extent, found.fault.pattern) == ("fault", extent, pattern)
    assert where in found.summary


def test_one_last_place_among_exact_bits_is_a_fault():
    dump = tw.matmul(A, B, device=H100)
    dump.view(np.uint32)[7, 7] ^= 1
    assert tw.diagnose("matmul", A, B, observed=dump, device=H100).fault.first == (7, 7)


class TestFaultsSeenOnCards:
    X = np.random.default_rng(1).standard_normal((64, 2048), np.float32)

    def test_layer_norm_with_a_pcc_of_0_707(self):
        """tt-metal issue 21482."""
        dump = tw.layer_norm(self.X, device=HERRERA)
        dump[:, 1024:] = 0
        assert tw.compare(tw.reference.layer_norm(self.X), dump).pcc == pytest.approx(0.707, abs=0.005)
        fault = tw.diagnose("layer_norm", self.X, observed=dump, device=HERRERA).fault
        assert (fault.extent, fault.columns) == ("columns", (1024, 2047))

    def test_softmax_that_includes_the_padding(self):
        """tt-metal issue 19781."""
        x = self.X[:, :7]
        dump = tw.softmax(np.pad(x, [(0, 0), (0, 25)]), device=HERRERA)[:, :7]
        assert (
            tw.diagnose("softmax", x, observed=dump, device=HERRERA).fault.pattern == "padding included in a reduction"
        )

    def test_a_damaged_core(self):
        dump = tw.rms_norm(self.X, device=HERRERA)
        hit = np.random.default_rng(2).random(dump.shape) < 0.011
        dump[hit] = np.inf
        fault = tw.diagnose("rms_norm", self.X, observed=dump, device=HERRERA).fault
        assert (fault.pattern, fault.count) == ("scattered non-finite values", hit.sum())

    def test_one_corrupted_column(self):
        dump = tw.rms_norm(self.X[:, :32], device=HERRERA)
        dump[:, 3] = dump[:, 4]
        assert tw.diagnose("rms_norm", self.X[:, :32], observed=dump, device=HERRERA).fault.where == "column 3"

    def test_a_reduction_over_one_tile(self):
        x = self.X[:, :256]
        dump = tw.softmax(x.reshape(-1, 32), device=HERRERA).reshape(x.shape)
        assert tw.diagnose("softmax", x, observed=dump, device=HERRERA).fault.pattern == "reduction over one tile only"


DEVICES = [
    H100,
    f"{H100},out_dtype=bf16",
    "h100:dtype=e4m3",
    "a100:dtype=fp16,accumulate=fp16",
    "mi300x:dtype=bf16",
    N150,
    "p150:dtype=bf16,math_fidelity=LoFi,fp32_dest_acc_en=true",
    "n150:dtype=bf16,fp32_dest_acc_en=true,out_dtype=bf16",
]


def clean_dump(seed):
    """An op, its operands, the believed device, and a result that no fault has touched."""
    rng = np.random.default_rng(seed)
    m, k, n = rng.choice([32, 50, 64]), rng.choice([64, 100, 256]), rng.choice([32, 64, 80])

    def draw(*shape):
        normal = rng.standard_normal(shape, np.float32)
        return [normal, rng.random(shape, np.float32), normal * np.exp(rng.standard_normal(shape, np.float32) / 2)][
            seed % 3
        ]

    order, way = rng.permutation(k), rng.integers(4)
    if seed % 4 == 3:
        op, device, x = (
            rng.choice(["softmax", "rms_norm", "layer_norm"]),
            rng.choice(["p150:dtype=bf16,fp32_dest_acc_en=true", "n150:dtype=bf16", H100]),
            draw(m, k),
        )
        if way == 0:
            return op, (x,), device, getattr(tw, op)(x, device=device)
        if way == 1:
            return op, (x,), device, getattr(tw, op)(x[:, order], device=device)[:, np.argsort(order)]
        tensor = torch.from_numpy(x).bfloat16()
        result = tensor.softmax(-1) if op == "softmax" else getattr(torch.nn.functional, op)(tensor, (k,), eps=1e-5)
        return op, (x,), device, result.float().numpy()
    device, a, b = tw.device(rng.choice(DEVICES)), draw(m, k), draw(k, n)
    if way == 0:
        return "matmul", (a, b), device, tw.matmul(a, b, device=device)
    if way == 1:
        return "matmul", (a, b), device, tw.matmul(a[:, order], b[order], device=device)
    if way == 2:
        halves = tw.matmul(a[:, 32:], b[32:], device=device), tw.matmul(a[:, :32], b[:32], device=device)
        return "matmul", (a, b), device, np.add(*halves)
    product = tw.cast(a, device.dtype) @ tw.cast(b, device.dtype)
    return (
        "matmul",
        (a, b),
        device,
        product.astype(ml_dtypes.bfloat16 if device.out_dtype else np.float32).astype(np.float32),
    )


def planted(dump, seed):
    rng, y = np.random.default_rng(seed), dump.copy()
    row, column = rng.integers(y.shape)
    size = np.abs(y).max()
    match rng.integers(7):
        case 0:
            y[row, column] += size * rng.uniform(0.2, 1)
        case 1:
            y[row] = y[row - 1]
        case 2:
            y[:, column] *= 1.5
        case 3:
            y[:16, 16:32], y[16:32, :16] = dump[16:32, :16], dump[:16, 16:32]
        case 4:
            y[:32, :32] = dump[:32, :32].T
        case 5:
            y[rng.integers(len(y), size=9), rng.integers(y.shape[1], size=9)] = np.nan
        case 6:
            y[row, column] = 0 if abs(y[row, column]) > size / 4 else -size
    return y


@pytest.mark.slow
def test_seeded_dumps_in_both_directions():
    accused, missed, seeds = [], [], range(200)
    for seed in seeds:
        op, operands, device, dump = clean_dump(seed)
        if (found := tw.diagnose(op, *operands, observed=dump, device=device)).verdict == "fault":
            accused.append((seed, op, str(device), found.summary))
        if tw.diagnose(op, *operands, observed=planted(dump, seed), device=device).verdict != "fault":
            missed.append(seed)
    assert accused == []
    assert len(missed) <= 0.05 * len(seeds), missed


def test_batches_vectors_and_bad_shapes():
    a, b = A.reshape(2, 1, 32, 256), B.T.reshape(3, 32, 256).swapaxes(1, 2)
    dump = tw.matmul(a, b, B[0, :32], H100)
    dump[1, 2, 3, 4] += 1
    assert tw.diagnose("matmul", a, b, B[0, :32], observed=dump, device=H100).fault.first == (1, 2, 3, 4)
    assert tw.diagnose("matmul", A, B[:, 0], observed=A @ B[:, 0], device=H100).verdict == "rounding"
    assert tw.diagnose("column_sum", A, observed=A.sum(0), device=N150).verdict == "rounding"
    assert tw.diagnose("mul", A, 3.0, observed=A * 4, device=N150).verdict == "fault"
    with pytest.raises(tw.InputError, match="observed has shape"):
        tw.diagnose("matmul", A, B, observed=A, device=H100)


@pytest.mark.parametrize(
    ("order", "pattern"), [(np.r_[:64, 96:2048], "K block lost"), (np.r_[:2048, 64:96], "K block counted twice")]
)
def test_a_fault_far_below_the_rounding_error_is_found_by_its_bits(order, pattern):
    a, b = (np.random.default_rng(3).random(shape, np.float32) for shape in ((32, 2048), (2048, 64)))
    fault = tw.diagnose("matmul", a, b, observed=tw.matmul(a[:, order], b[order], device=N150), device=N150).fault
    assert fault.pattern == pattern


def test_a_scaled_output_and_an_order_that_changes_few_bits():
    a, b = (np.random.default_rng(4).standard_normal(shape, np.float32) for shape in ((64, 2048), (2048, 96)))
    scaled = tw.matmul(a, b, device=N150) * 1.25
    assert tw.diagnose("matmul", a, b, observed=scaled, device=N150).fault.detail == "by 1.25"
    device, order = "p150:dtype=bf16,fp32_dest_acc_en=true", np.r_[:2016, 2032:2048, 2016:2032]
    found = tw.diagnose("matmul", a, b, observed=tw.matmul(a[:, order], b[order], device=device), device=device)
    assert (found.verdict, 0 < found.score.mismatches < 300) == ("rounding", True)
