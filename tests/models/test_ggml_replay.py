"""Decoding with replayed graphs, against the same graphs run op by op."""

import ctypes
import signal
import sys
from collections import Counter

import numpy as np
import pytest

import tiletwin as tw
from tiletwin._models.arithmetic import Arithmetic
from tiletwin.ggml._interrupts import call_with_callbacks
from tiletwin.ggml._library import TensorStruct

from support import assert_same_words

WORMHOLE = "wormhole:math_fidelity=HiFi4"


class Watcher:
    """With one, every op runs in Python."""

    def __init__(self):
        self.ops = Counter()

    def resolved(self, name, device):
        pass

    def saw(self, site, operands, result):
        self.ops[site.op] += 1


def decoded(model, tokens):
    return [model._llama.decode([token]) for token in tokens]


def two_texts(model):
    """The second starts from a cleared cache, and returns to the first one's graph."""
    logits = []
    for prompt in ([5, 6, 7], [9] * 20):
        model._llama.forget()
        model._ledger.reset_counts()
        logits += [model._llama.decode(prompt), *decoded(model, range(40, 44))]
    return logits


def assert_as_op_by_op(path, device, use=two_texts, **options):
    outcomes = []
    for watcher in (Watcher(), None):
        with tw.ggml.Model(path, device, **{"context": 256, "threads": 2} | options) as model:
            model._ledger.watcher = watcher
            outcomes.append((np.concatenate(use(model)), model._ledger.report()))
            plans = [plan for plans in model._llama._backend._plans.values() for plan in plans]
            assert any(plan._replay for plan in plans) == (watcher is None)
    (expected, expected_report), (actual, report) = outcomes
    assert_same_words(actual, expected)
    assert report == expected_report
    return actual


@pytest.mark.parametrize(
    ("kind", "device", "options"),
    [
        ("F16", WORMHOLE, {}),
        ("Q8_0", "n150", {"threads": 1}),
        ("F16", "h100:dtype=bf16", {}),
        ("rwkv6", "n150", {}),
        ("F32 experts", "n150", {}),
        ("F16", "n150", {"cache_type": "q8_0/f16"}),
        ("F16", WORMHOLE, {"overrides": {"SOFT_MAX": "cpu", "ADD": "cpu"}}),
        ("F16", WORMHOLE, {"overrides": {"blk.1": "math_fidelity=LoFi"}}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("F32", "wormhole:dtype=fp32", {}),
                ("F32", "wormhole:exact=all", {}),
                ("F16", "p150:preset=ttnn", {"flash_attention": True}),
                ("F16", "a100:preset=pytorch", {}),
                ("Q4_0", "mi300x", {"layers": 1}),
                ("rwkv6", "h100", {"overrides": {"MUL": "cpu"}}),
            ]
        ),
    ],
)
def test_the_logits_and_the_report_stay(files, kind, device, options):
    assert_as_op_by_op(files[kind], device, **options)


def test_the_cache_outgrows_a_graph(files):
    """llama.cpp builds another after every 256 tokens."""
    assert_as_op_by_op(
        files["F16"], WORMHOLE, lambda x: [x._llama.decode(range(1, 253)), *decoded(x, range(40, 48))], context=512
    )


@pytest.mark.parametrize("name", [b"blk.1.ffn_up.weight", b"blk.0.attn_norm.weight"])
def test_a_changed_weight_is_seen(files, name):
    def use(model):
        llama = model._llama
        before = decoded(model, range(40, 44))
        sources = (x for node in llama._nodes for x in TensorStruct.from_address(node).src if x)
        weight = next(x for x in sources if TensorStruct.from_address(x).name == name)
        llama._api.set_tensor(weight, ctypes.create_string_buffer(256), 0, 256)
        llama.forget()
        return before + decoded(model, range(40, 44))

    before, after = assert_as_op_by_op(files["F16"], WORMHOLE, use).reshape(2, 4, -1)
    assert (before != after).any(1).all()


@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
def test_no_op_of_a_llama_on_tensix_is_left_in_python(files, kind, monkeypatch):
    with tw.ggml.Model(files[kind], WORMHOLE, context=256) as model:
        decoded(model, [1, 2])
        assert model._llama._backend._recordings.refusals == set()
        monkeypatch.setattr(Arithmetic, "run", None)
        assert np.isfinite(decoded(model, [3])).all()


def test_a_gpu_replays_its_products_too(files, monkeypatch):
    with tw.ggml.Model(files["F16"], "h100:dtype=bf16", context=256) as model:
        decoded(model, [1, 2])
        monkeypatch.setattr(Arithmetic, "run", None)
        assert np.isfinite(decoded(model, [3])).all()


def test_a_watcher_that_comes_later_sees_every_op(files):
    with tw.ggml.Model(files["F16"], WORMHOLE, context=256) as model:
        decoded(model, [1, 2, 3])
        model._ledger.watcher = watcher = Watcher()
        decoded(model, [4])
    assert watcher.ops["MUL_MAT"] == 19


def test_a_replay_checks_its_row_indices(files, monkeypatch):
    from tiletwin.ggml._memory import Rows

    def spoiled(store, start, data, set_bytes=Rows.set):
        set_bytes(store, start, np.full_like(data, 255) if store.type.name == "I64" else data)

    with tw.ggml.Model(files["F16"], WORMHOLE, context=256) as model:
        expected = decoded(model, [1, 2, 3])
        with monkeypatch.context() as patch, pytest.raises(tw.InputError, match="row index"):  # noqa: PT012
            patch.setattr(Rows, "set", spoiled)
            decoded(model, [4])
        model._llama.forget()
        assert_same_words(np.concatenate(decoded(model, [1, 2, 3])), np.concatenate(expected))


@pytest.mark.skipif(sys.platform == "win32", reason="uses libc")
def test_ctrl_c_is_not_lost_on_the_way_into_a_callback():
    libc, before, calls = ctypes.CDLL(None), signal.getsignal(signal.SIGINT), []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    def compare(*_):
        signal.raise_signal(signal.SIGINT)
        calls.append("finished")
        return 0

    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            call_with_callbacks(libc.qsort, (ctypes.c_int * 2)(), 2, 4, compare)
        assert (calls, signal.getsignal(signal.SIGINT)) == (["finished"], signal.default_int_handler)
    finally:
        signal.signal(signal.SIGINT, before)
