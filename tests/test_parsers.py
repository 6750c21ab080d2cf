"""Our own parsers may only succeed or raise `TiletwinError`, whatever they are given."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import tiletwin as tw
from tiletwin._devices.base import readers
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._families.matrix.files import RULE_KEYS
from tiletwin._families.tensix.device import TensixDevice
from tiletwin.programs import Program

seeded = settings(max_examples=400, deadline=None, derandomize=True, database=None)
only_our_errors = contextlib.suppress(tw.TiletwinError)

KEYS = st.sampled_from(
    sorted({*readers(MatrixDevice), *readers(TensixDevice), *RULE_KEYS, "rule", "k", "name", "_chip"})
)
VOCABULARY = """bf16 fp16 fp32 fp64 tf32x3 e4m3/e5m2 mxfp4 nvfp4/bf16 bfp8_b ue8m0 true 0 1 -1 4 16 64 1e9 99999999999
hifi2 ttnn nearest exact fma late_c pairwise all wgmma mma.sync.k0 tcgen05.kind::mxf4.block0 mma.f32.f16 / +"""
WORDS = st.sampled_from(VOCABULARY.split())
TEXT = st.text(max_size=12)
VALUES = st.recursive(
    WORDS | TEXT | st.integers() | st.floats() | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)
NAMES = st.sampled_from(["h100", "b200", "mi300x", "n150", "ipu21", "custom"]) | TEXT


@st.composite
def mangled(draw, text):
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        text = text[:start] + draw(WORDS | TEXT) + text[start + draw(st.integers(0, 8)) :]
    return text


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


def use(device):
    assert tw.device(str(device)) == device
    for op in ("matmul", "add"):
        with only_our_errors:
            str(tw.resolve(op, np.ones(2), np.ones(2), device=device).evidence)


@seeded
@given(NAMES, st.lists(st.tuples(KEYS, WORDS | TEXT), max_size=4))
def test_device_text(name, pairs):
    with only_our_errors:
        use(tw.device(f"{name}:" + ",".join(f"{key}={value}" for key, value in pairs)))


@seeded
@given(NAMES, st.dictionaries(KEYS, VALUES, max_size=3))
def test_device_keywords(name, keywords):
    with only_our_errors:
        use(
            tw.device(
                name, **{"dtype": "fp16", **({"block": 4, "align_bits": 20} if name == "custom" else {}), **keywords}
            )
        )


@seeded
@given(
    st.sampled_from(
        ["tcgen05.mma.m128n8k64.kind::mxf4nvf4.scale_vec::4x.f32.e2m1.e2m1.ue4m3", "v_mfma_f32_4x4x4_16b_f16"]
    ).flatmap(mangled)
)
def test_mnemonics(text):
    for name in ("b200", "mi300x"):
        with only_our_errors:
            use(tw.device(name, instruction=text))


VOLTA = (Path(tw.__file__).parent / "_families/matrix/chips/volta.toml").read_text()
FILE_KEYS = KEYS | st.sampled_from(
    ["inputs", "instructions", "mixed", "extends", "settings", "mode", "products", "nan"]
)


@seeded
@given(
    mangled(VOLTA)
    | st.builds(
        lambda line, key, value: "\n".join(
            [
                *VOLTA.split("\n")[:line],
                f"{key} = {json.dumps(value, separators=(',', '='))}",
                *VOLTA.split("\n")[line + 1 :],
            ]
        ),
        st.integers(0, 20),
        FILE_KEYS,
        VALUES,
    )
)
def test_device_files(folder, text):
    (folder / "unit.toml").write_text(text, "utf-8")
    with only_our_errors:
        use(tw.device(folder / "unit.toml"))


@seeded
@given(mangled("pcc>=0.99, max_abs < 1e-3"))
def test_gates(text):
    with only_our_errors:
        assert tw.compare([1, 2], [1, 3]).passes(text) in (True, False)


BYTES = st.lists(st.integers(0, 4), min_size=4, max_size=4).map(lambda codes: int.from_bytes(codes, "little"))


@seeded
@given(st.tuples(BYTES, BYTES | st.just(0), BYTES) | st.lists(VALUES, max_size=4))
def test_program_words(words):
    with only_our_errors:
        assert Program.decode(words).encode() == tuple(words)


@seeded
@given(
    mangled("Title\na;b;c\n1,5;2;3e2\n4;nan;-6\n"),
    st.sampled_from(["", ":header=true", ":decimal=comma"]) | mangled(":format=bf16,shape=3x2"),
)
def test_text_files_and_their_options(folder, text, options):
    (folder / "x.csv").write_text(text, "utf-8")
    with only_our_errors:
        assert tw.load(f"{folder}/x.csv{options}").size


@seeded
@given(st.integers(0, 140), st.binary(max_size=4), st.sampled_from(["npy", "npz"]))
def test_damaged_numpy_files(folder, start, damage, kind):
    path = folder / f"x.{kind}"
    (np.save if kind == "npy" else np.savez_compressed)(path, np.ones((2, 3), np.float32))
    data = path.read_bytes()
    path.write_bytes(data[:start] + damage + data[start + len(damage) :])
    with only_our_errors:
        assert tw.load(path).size <= 24
