"""Decoding with replayed graphs, against the same graphs run op by op."""

import ctypes
import shutil
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from ctypes import c_bool, c_int32, c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np
import pytest
from models import random_models

import tiletwin as tw
from tiletwin._models.arithmetic import Arithmetic
from tiletwin._models.ledger import Ledger
from tiletwin.ggml._interrupts import call_with_callbacks
from tiletwin.ggml._library import ElementType, TensorStruct, load_library
from tiletwin.ggml._llama import Llama
from tiletwin.ggml._memory import DeviceBuffer, Owner, Rows
from tiletwin.ggml._replaying import GraphReplay, GraphStep, Recordings

from support import assert_same_words

WORMHOLE = "wormhole:math_fidelity=HiFi4"


class Watcher:
    """With one, every op runs in Python."""

    def __init__(self):
        self.ops = Counter()

    def resolved(self, name, device):
        pass

    def approximated(self, device):
        pass

    def launched(self, choices, assumed):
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


@pytest.mark.parametrize("device", [WORMHOLE, "h100:dtype=bf16"])
def test_batches_of_changing_sizes(files, device):
    """llama.cpp builds each of these graphs at the same addresses."""

    def use(model):
        sizes = [1, 2, 3] * 3 + [4, 1, 1, 2, 33, 2, 2, 1]
        return [model._llama.decode(range(i, i + n), every=i > 12) for i, n in enumerate(sizes)]

    assert_as_op_by_op(files["F16"], device, use)


@pytest.mark.parametrize("device", [WORMHOLE, "h100:dtype=bf16"])
def test_a_cache_that_is_cut_shifted_and_restored(files, device):
    """Then a token's place in the cache is not its position, and the keys are rotated where they lie."""
    call = load_library().function
    remove = call("llama_memory_seq_rm", c_bool, c_void_p, *[c_int32] * 3)
    shift = call("llama_memory_seq_add", None, c_void_p, *[c_int32] * 4)
    save, load = (
        call(f"llama_state_seq_{x}_data", c_size_t, c_void_p, c_void_p, c_size_t, c_int32) for x in ("get", "set")
    )

    def use(model):
        context, state = model._llama._context, ctypes.create_string_buffer(2**16)
        cache, logits = model._llama._api.memory(context), decoded(model, range(40, 48))
        size = save(context, state, len(state), 0)
        for token in (50, 60, 70):
            assert remove(cache, 0, 1, 3)
            shift(cache, 0, 3, -1, -2)
            logits += decoded(model, [token, token + 1])
        for _ in range(2):
            assert load(context, state, size, 0) == size > 0
            logits += decoded(model, [80])
        return logits

    assert_same_words(*assert_as_op_by_op(files["F16"], device, use)[-2:])


def alone(path, device, tokens):
    with tw.ggml.Model(path, device, context=256) as model:
        model._ledger.watcher = Watcher()
        return np.concatenate(decoded(model, tokens)), model._ledger.report()


def test_models_of_one_shape_decode_in_threads(files):
    cases = [(files[kind], WORMHOLE) for kind in ("F16", "Q8_0")] + [(files["F16"], "wormhole:math_fidelity=LoFi")]
    with ExitStack() as stack, ThreadPoolExecutor(3) as pool:
        models = [stack.enter_context(tw.ggml.Model(*case, context=256, threads=2)) for case in cases]
        for case, logits in zip(cases, pool.map(decoded, models, [range(12)] * 3), strict=True):
            assert_same_words(np.concatenate(logits), alone(*case, range(12))[0])


def test_models_share_a_registered_device(files):
    """Their nodes differ only in their weights' values. Closing one ends the other's recordings too."""
    paths = files["F16"], random_models.llama(files["F16"].with_name("other.gguf"), "F16", seed=1)
    expected = [alone(path, WORMHOLE, range(12)) for path in paths]
    with tw.ggml.register(WORMHOLE, threads=2) as backend, ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        llamas = [stack.enter_context(closing(Llama(load_library(), x, backend, None, 256, 2))) for x in paths]
        logits = list(pool.map(lambda llama: [llama.decode([token]) for token in range(8)], llamas))
        llamas[1].close()
        logits[0] += [llamas[0].decode([token]) for token in range(8, 12)]
        assert backend._ledger.matmuls.total() == backend.report().ops["device"]["MUL_MAT"] == 20 * 19
    for actual, (wanted, _) in zip(logits, expected, strict=True):
        assert_same_words(np.concatenate(actual), wanted[: len(actual)])
    assert (expected[0][0] != expected[1][0]).any()


@pytest.mark.skipif(sys.platform == "win32", reason="an open file cannot be replaced")
@pytest.mark.usefixtures("llama_prefix")
def test_a_file_may_be_replaced_while_its_model_runs(tmp_path):
    old, new = (random_models.llama(tmp_path / f"{x}.gguf", "F16", width=512, hidden=512, seed=x) for x in (0, 1))
    path, device = shutil.copy(old, tmp_path / "model.gguf"), "h100:dtype=fp16"
    with tw.ggml.Model(path, device, context=256) as model:
        logits = decoded(model, range(3))
        new.replace(path)
        logits += decoded(model, range(3, 5))
    assert_same_words(np.concatenate(logits), alone(old, device, range(5))[0])


def test_a_replay_that_is_out_of_date_leaves_its_inputs_in_place():
    """A tensor that is filled through a view lies where an input lay, and the changed weight comes after both."""
    buffer, element, ledger = DeviceBuffer(0, 256), ElementType("F32", 1, 4, None), Ledger("h100")

    def place(start, count, is_weight=False):
        node = SimpleNamespace(raw=SimpleNamespace(data=start), type=element, is_weight=is_weight)
        node.byte_count, node.stored_shape = 4 * count, (1, 1, 1, count)
        return buffer, Owner(node, False, False)

    given, filled, result, weight = place(0, 4), place(0, 8), place(64, 4), place(128, 4, True)
    nodes = [(result, False, [given]), (filled, True, [result]), (result, False, [filled, weight])]
    replay = GraphReplay([GraphStep(lambda *_: None, *x, None, True) for x in nodes], ledger, Recordings(ledger))
    for _, owner in (given, weight):
        buffer.store(owner).set(0, np.full(16, 7, np.uint8))
    assert not replay.run()
    assert buffer.store(given[1]).get(0, 16).tolist() == [7] * 16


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
