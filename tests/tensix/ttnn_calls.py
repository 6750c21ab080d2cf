"""Runs a recorded call of ttnn, which names its inputs by recipe, as one of tiletwin's ops."""

import ml_dtypes
import numpy as np

import tiletwin as tw

SIMULATED = {"wormhole": "wormhole:preset=ttnn,grid=8x9", "blackhole": "blackhole:preset=ttnn,grid=13x10"}
_OPS = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "logsoftmax": "log_softmax"},
    **{"scale_mask_softmax": "softmax", "scaled_dot_product_attention": "attention"},
}
_NAMES = {
    **{"dim": "axis", "epsilon": "eps", "dtype": "out_dtype", "is_causal": "causal", "attn_mask": "mask"},
    **{"weight": "gamma", "residual_input_tensor": "residual"},
}
_SPECIAL = [0, 1 << 31, 0x7F800000, 0xFF800000, 0x7FC00000, 0xFFC00000, 0x3F800000, 0xBF800000, 0x123400, 0x80400000]


def _any_bits(rng, recipe):
    """Random words, special values and ordinary ones. ttnn's host makes every bf16 NaN the same."""
    shape = recipe["shape"]
    words = rng.randint(0, 2**32, shape, dtype=np.uint32)
    words = np.where(rng.random_sample(shape) < 0.1, np.array(_SPECIAL, np.uint32)[rng.randint(0, 10, shape)], words)
    ordinary = (rng.standard_normal(shape) * recipe["scale"]).astype(np.float32).view(np.uint32)
    words = np.where(rng.random_sample(shape) < 0.5, ordinary, words)
    if recipe["dtype"] == "float32":
        return words.view(np.float32)
    values = (words >> 16 << 16).view(np.float32)
    return np.where(np.isnan(values), np.float32(np.nan), values)


def tensor(recipe):
    if not isinstance(recipe, dict):
        return recipe
    rng, shape, dist = np.random.RandomState(recipe["seed"]), recipe["shape"], recipe["dist"]
    if dist == "bits":
        return _any_bits(rng, recipe)
    if dist == "every_bf16":
        values = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32).reshape(shape)
        return np.where(np.isfinite(values), values, np.float32(0))
    draws = rng.standard_normal(shape) if dist == "normal" else rng.random_sample(shape)
    values = (np.where(draws < 0.3, recipe["scale"], 0) if dist == "mask" else draws * recipe["scale"]).astype(
        np.float32
    )
    return values if recipe["dtype"] == "float32" else values.astype(ml_dtypes.bfloat16).astype(np.float32)


def as_op(case, make=tensor):
    """The op's name, its operands and its keywords."""
    call = case["call"].rpartition(".")[2]
    recipes, keywords = list(case["args"]), {**case["tensors"], **case["kwargs"]}
    if call == "scale_mask_softmax":
        recipes, keywords["scale"], keywords["mask"] = recipes[:1], *recipes[1:]
    for config in ("compute_kernel_config", "program_config"):
        keywords |= keywords.pop(config, {})
    names = _NAMES | ({"bias": "beta"} if "norm" in call else {})
    keywords = {names.get(key, key): x for key, x in keywords.items() if key not in ("keepdim", "is_causal_mask")}

    data = [x["dtype"] for x in (*recipes, keywords.get("residual")) if isinstance(x, dict)]
    keywords["dtype"] = (data[0], data[-1])
    for key in keywords.keys() & {"gamma", "beta", "bias", "mask", "residual"}:
        if key != "residual":
            keywords["weight_dtype"] = keywords[key]["dtype"]
        keywords[key] = make(keywords[key])
    operands = [make(x) for x in recipes]
    if call == "linear":
        operands[1] = operands[1].T
    return _OPS.get(call, call), operands, keywords


def run(case, chip, **more):
    op, operands, keywords = as_op(case)
    return getattr(tw, op)(*operands, device=SIMULATED[chip], **keywords, **more)
