"""Single products under `preset=llama.cpp`, against llama.cpp's own kernels. llama_cuda.txt says how those were run."""

from pathlib import Path

import numpy as np
import pytest
from models.ggml_products import Case, digest, inputs, on_device

import tiletwin as tw

from support import assert_same_words

pytestmark = pytest.mark.usefixtures("llama_prefix")

LINES = Path(__file__).with_name("llama_cuda.txt").read_text("utf-8").splitlines()
RECORDS = dict(line.split(" ", 1)[::-1] for line in LINES if not line.startswith("#"))


@pytest.mark.parametrize("record", RECORDS)
def test_the_bits_are_those_of_the_kernel(record):
    card, kind, rows, depth, tokens, *form = record.split()
    case = Case(kind, int(rows), int(depth), int(tokens), " ".join(form))
    assert digest(on_device(f"{card}:preset=llama.cpp", case, threads=2)[0]) == RECORDS[record]


@pytest.mark.parametrize(
    ("kind", "form", "settings"),
    [
        ("F16", "", "dtype=fp16,accumulate=fp16"),
        ("F16", "precise", "dtype=bf16"),
        ("BF16", "", "dtype=bf16"),
        ("F32", "", "dtype=tf32,input_rounding=nearest_away"),
    ],
)
def test_cublas_has_the_formats_that_llama_cpp_asks_for(kind, form, settings):
    case = Case(kind, 32, 576, 17, form)
    weights, _, x, _ = inputs(case)
    actual, report = on_device("a100:preset=llama.cpp", case)
    expected = tw.matmul(x, weights[0].T.astype(np.float32), device=f"a100:{settings}")
    assert_same_words(actual, np.asarray(expected, np.float32))
    assert any("cuBLAS takes K in order" in line for line in report.assumed)


def test_fp4_activations_are_labelled():
    case = Case("MXFP4", 32, 256, 27)
    assert on_device("rtx5090:preset=llama.cpp", case)[1].approximate == ["MUL_MAT"]
    assert on_device("rtx4090:preset=llama.cpp", case)[1].approximate == []
