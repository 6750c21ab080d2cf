"""The drop-in against ttnn 0.81.1 itself on Tenstorrent's simulator: the same call, spelt the same way."""

import functools
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from tensix import ttnn_calls

import tiletwin.ttnn as ttnn

from support import assert_same_words, shared

CHIPS = {"wormhole": "wormhole:grid=8x9", "blackhole": "blackhole:grid=13x10"}
HERE = Path(__file__).parent
RECORDED = [
    case
    for path in (HERE / "ttnn-results.json", HERE.parent / "tensix/ttnn-results.json")
    for case in json.loads(path.read_text())["calls"]
    if "logsoftmax" not in case["call"]  # only ttnn's moreh operations have it
]


def argument(value, device):
    if isinstance(value, list):
        return [argument(item, device) for item in value]
    if isinstance(value, str) and value.startswith("ttnn."):
        return eval(value, {"ttnn": ttnn, "make": ttnn_calls.tensor, "tensor": lambda recipe: argument(recipe, device)})
    if not isinstance(value, dict):
        return value
    layout = ttnn.ROW_MAJOR_LAYOUT if value.get("row_major") else ttnn.TILE_LAYOUT
    data = torch.from_numpy(ttnn_calls.tensor(value))
    return ttnn.from_torch(data, getattr(ttnn, value["dtype"]), layout=layout, device=device)


def keyword(key, value, device):
    if key == "compute_kernel_config":
        return ttnn.WormholeComputeKernelConfig(**value | {"math_fidelity": ttnn.MathFidelity[value["math_fidelity"]]})
    if key == "program_config" and isinstance(value, dict):
        return ttnn.SDPAProgramConfig(compute_with_storage_grid_size=(8, 8), **value)
    if key == "core_grid":
        return ttnn.CoreGrid(**dict(zip("xy", map(int, value.split("x")), strict=True)))
    return getattr(ttnn, value) if key == "dtype" else argument(value, device)


def call(case, chip):
    device = ttnn.open_device(device_id=0, chip=CHIPS[chip])
    keywords = {key: keyword(key, value, device) for key, value in (case["tensors"] | case["kwargs"]).items()}
    if keywords.pop("approximate", None):
        keywords["variant"] = ttnn.GeluVariant.Tanh
    return functools.reduce(getattr, case["call"].split("."), ttnn)(*argument(case["args"], device), **keywords)


@pytest.mark.parametrize("chip", CHIPS)
def test_every_shared_vector(chip):
    expected = np.load(shared(f"conformance/ttnn/{chip}.npz"))
    cases = [case for case in json.loads(shared("conformance/ttnn/index.json").read_text()) if chip in case["chips"]]
    assert len(cases) == len(expected.files)
    for case in cases:
        result, wanted = call(case, chip), expected[case["name"]]
        assert (result.shape, result.dtype, result.approximate) == (case["shape"], getattr(ttnn, case["dtype"]), ())
        assert_same_words(ttnn.to_torch(result).float().numpy().ravel()[: len(wanted)], wanted, case["name"])


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["call"])
def test_further_calls(case):
    result = call(case, case["chip"])
    # Without a weight, layer norm leaves -mean / deviation in the padding, which could raise a shared exponent.
    is_exposed = case["call"] == "layer_norm" and any(
        x["dtype"].endswith("_b") and x["shape"][-1] % 16 for x in case["args"]
    )
    expected = ["share an exponent"] if is_exposed and "weight" not in case["tensors"] else []
    assert len(result.approximate) == len(expected)
    assert all(map(str.__contains__, result.approximate, expected))
    assert result.dtype.name.lower() == case.get("dtype", result.dtype.name.lower())
    assert hashlib.sha256(result.to_numpy().astype("<f4").tobytes()).hexdigest()[:16] == case["sha256"]


@pytest.mark.parametrize("layout", [ttnn.TILE_LAYOUT, ttnn.ROW_MAJOR_LAYOUT])
def test_a_mesh_mapper_makes_the_device_convert(device, layout):
    """By ttnn's py_to_tt_tensor.cpp. A core's tilizing loses subnormals and NaN, which the host keeps."""
    mapper = ttnn.ReplicateTensorToMesh(device)
    usual, odd = torch.randn(3, 40, generator=torch.manual_seed(0)), torch.tensor([[2.0**-130, torch.nan, 1.5]])

    def sent(x, dtype=ttnn.bfloat16, **more):
        return ttnn.from_torch(x, dtype, layout=layout, **{"device": device, "mesh_mapper": mapper} | more)

    plain = sent(usual)
    assert (plain.layout, plain.dtype, plain.approximate) == (layout, ttnn.bfloat16, ())
    assert torch.equal(plain.to_torch(), usual.bfloat16())
    changed = sent(odd)
    assert changed.to_list() == [[0, np.inf, 1.5]]
    assert "mesh_mapper" in changed.approximate[0]
    assert bool(sent(odd.bfloat16()).approximate) == (layout is ttnn.TILE_LAYOUT)
    for kept in (sent(odd, preserve_nan_values=True), sent(odd, device=None), sent(odd, mesh_mapper=None)):
        np.testing.assert_array_equal(kept.to_numpy(), odd.numpy())
        assert not kept.approximate
