"""JAX's products on a device, under each of its transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas

import tiletwin as tw

from support import assert_same_bits

A, B, G = (tw.testing.random(shape, seed=seed) for seed, shape in enumerate([(3, 8, 96), (96, 16), (8, 16)]))
TF32 = "a100:dtype=tf32,input_rounding=nearest_away"


def test_a_tpu_prints_the_digits_of_its_report():
    """jax issue 9973."""
    a, b = jnp.array([[0.3744, 0.1656], [0.4707, 0.1663]]), jnp.array([[0.3946, 0.1186], [0.1569, 0.3145]])
    with tw.jax.emulate("tpu-v5e"):
        assert_same_bits(jnp.dot(a, b), np.float32([[0.17405128, 0.09669876], [0.21180916, 0.10805416]]))


@pytest.mark.parametrize(
    ("chip", "dtype", "options", "device"),
    [
        ("a100", "float32", {}, TF32),
        ("a100", "float32", {"precision": "high"}, TF32),
        ("a100", "float32", {"precision": "highest"}, "a100:dtype=fp32"),
        ("v100", "float32", {}, "v100:dtype=fp32"),
        ("a100", "float32", {"precision": "BF16_BF16_F32"}, "a100:dtype=bf16"),
        ("a100", "bfloat16", {}, "a100:dtype=bf16,out_dtype=bf16"),
        ("a100", "bfloat16", {"preferred_element_type": "float32"}, "a100:dtype=bf16"),
        ("h100", "float8_e4m3fn", {"preferred_element_type": "float32"}, "h100:dtype=e4m3,promote_every=128"),
        ("a100:dtype=fp16", "float32", {"precision": "highest"}, "a100:dtype=fp16"),
        ("n150:dtype=bf16", "float32", {}, "n150:dtype=bf16"),
    ],
)
def test_precision_and_types_decide(chip, dtype, options, device):
    a, b = (jnp.asarray(x, dtype) for x in (A[0], B))
    with tw.jax.emulate(chip):
        result = jnp.dot(a, b, **options)
    assert result.dtype == options.get("preferred_element_type", dtype)
    assert_same_bits(result, tw.matmul(np.asarray(a), np.asarray(b), device=device))


def test_integers():
    a, b = (np.int8(x * 60) for x in (A[0], B))
    with tw.jax.emulate("a100") as run:
        assert np.array_equal(jnp.dot(a, b, preferred_element_type="int32"), a.astype(int) @ b)
    assert run.ops == {"device": {"dot_general": 1}, "cpu": {}}


def in_pallas(a, b):
    def kernel(a, b, out):
        out[...] = a[...] @ b[...]

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(G.shape, np.float32), interpret=True)(a, b)


@pytest.mark.parametrize(
    "function",
    [
        jax.jit(jnp.matmul),
        jax.vmap(jnp.dot, (0, None)),
        lambda a, b: lax.scan(lambda _, x: (None, x @ b), None, a)[1],
        lambda a, b: jnp.einsum("kmb,bnk->bmn", a.T, jnp.stack([b.T] * 3)),
        lambda a, b: jnp.stack([in_pallas(x, b) for x in a]),
    ],
    ids=["jit", "vmap", "scan", "einsum", "pallas"],
)
def test_transformations(function):
    a, b = jnp.asarray(A), jnp.asarray(B)
    on_cpu = function(a, b)
    with tw.jax.emulate("a100"):
        assert_same_bits(function(a, b), tw.matmul(A, B, device=TF32))
    assert_same_bits(function(a, b), on_cpu)


def test_gradients():
    with tw.jax.emulate("a100") as run:
        of_a, of_b = jax.jit(jax.grad(lambda a, b: ((a @ b) * G).sum(), (0, 1)))(A[0], B)
    assert_same_bits(of_a, tw.matmul(G, B.T, device=TF32))
    assert_same_bits(of_b, tw.matmul(A[0].T, G, device=TF32))
    assert run.ops["device"] == {"dot_general": 2}
    assert "K in order" in str(run.report())


def test_subnormals_survive_xlas_threads():
    a, b = tw.testing.random((256, 256), seed=1) * np.float32(2.0**-130), tw.testing.random((256, 256), seed=2)
    with tw.jax.emulate("a100"):
        result = np.asarray(jax.jit(jnp.dot)(a, b))
    assert result.any()
    assert_same_bits(result, tw.matmul(a, b, device=TF32))


def test_what_stays_on_the_cpu_is_reported():
    def model(a, b):
        with jax.named_scope("head"):
            kept = a @ b
        return kept, jnp.dot(a, b, precision="highest"), jnp.convolve(a[0], b[0]), a @ b

    with tw.jax.emulate("tpu-v5e", overrides={"head": "cpu"}) as run:
        kept, *_, emulated = jax.jit(model)(A[0], B)
    report = run.report()
    assert_same_bits(kept, jnp.dot(A[0], B))
    assert_same_bits(emulated, tw.matmul(A[0], B, device="tpu-v5e:dtype=bf16"))
    assert report.ops == {"device": {"dot_general": 1}, "cpu": {"dot_general": 2, "conv_general_dilated": 1}}
    assert "several bf16 passes" in str(report)
