"""Replays against the functions that they were recorded from, on other data than the recording saw."""

import contextlib
import multiprocessing
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tiletwin as tw
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import BF16, FP32
from tiletwin._ops.composer import Composer
from tiletwin._parallel import run_all
from tiletwin._recording import as_one_step
from tiletwin._replay import Replay, Replayed, UnrecordableError, record, runner

from support import FLAVOURS, assert_same_words, awkward

DEVICE = tw.device("wormhole:dtype=bf16,math_fidelity=HiFi4")
X = tw.testing.random((4, 6, 40), seed=1)


def replay_of(function, *examples):
    """It is recorded on zeros, and fails if it would stay in Python."""
    replay = record(function, [np.zeros_like(x) for x in examples])

    def run(*arrays):
        result = np.empty(*replay.result)
        replay.run([x.ctypes.data for x in (*arrays, result)])
        return result

    return run


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("matmul", [(1, 300), (300, 700)]),
        ("matmul", [(3, 2, 70), (3, 70, 500)]),
        ("matmul", [(90, 64), (64, 3)]),
        ("add", [(5, 70), (70,)]),
        ("mul", [(3, 2**15), (3, 1)]),
        ("silu_mul", [(1, 2**13), (1, 2**13)]),
        ("softmax", [(9, 1024)]),
        ("rms_norm", [(2, 100), (100,)]),
        ("layer_norm", [(2, 100)]),
        ("row_sum", [(40, 50)]),
    ],
)
def test_an_op_gives_the_same_words(name, shapes):
    op, rng = partial(Composer(DEVICE, threads=3).run, name), np.random.default_rng(0)
    replayed = replay_of(op, *(np.empty(shape, np.float32) for shape in shapes))
    for flavour in FLAVOURS:
        operands = [awkward(rng, shape, FP32, flavour) for shape in shapes]
        assert_same_words(replayed(*operands), op(*operands), flavour)


def _overlapping(x):
    y = x.copy()
    y[..., 1:] = y[..., :-1]
    return y


def _filled(x):
    y = np.zeros((3, *x.shape), np.float32, like=x)
    y[0], y[1, :, ::2], y[2, 0] = x, -0.0, x[None, 1, :1]
    return y


def _from_a_reused_constant(x):
    y, constant = np.empty_like(x), np.arange(40, dtype=np.float32)
    y[:2] = constant[::-1]
    constant += 1
    y[2:] = constant
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.T.reshape(-1, 8),
        lambda x: x[::-1, 1::2, 37:2:-3].ravel(),
        lambda x: np.moveaxis(x, 0, -1).astype(np.float64),
        lambda x: x.view(bfloat16)[..., 1::2].astype(np.float32),
        lambda x: x.astype(np.float16).astype(np.float32),
        lambda x: x.view(np.uint8)[:, 2, 3:],
        lambda x: np.broadcast_to(x[..., :1], (2, 4, 6, 35)),
        lambda x: np.concatenate([x[0], np.ones((6, 3)), x[1, :, :0], x[2]], -1),
        lambda x: np.stack([*x, x[0]], -1),
        lambda x: np.full((2, 40), x[1, 1], like=x),
        _overlapping,
        _filled,
        _from_a_reused_constant,
    ],
)
def test_views_and_copies_are_numpys(function):
    actual, expected = replay_of(function, X)(X), function(X)
    assert (actual.shape, actual.dtype, actual.tobytes()) == (expected.shape, expected.dtype, expected.tobytes())


def _into_a_plain_array(x):
    y = np.empty(x.shape, x.dtype)
    y[...] = x
    return y


def _hiding_the_refusal(x):
    with contextlib.suppress(Exception):
        x = x[::-1] if x.any() else x
    return x


def _python_among_threads(x):
    y, step = np.empty_like(x), as_one_step(np.sort)
    run_all([partial(lambda i: y.__setitem__(i, step(x[i])), i) for i in range(len(x))], 2)
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x[:1, :1, :1] else x[::-1],
        lambda x: x[..., : 1 + int(x[0, 0, 0] > 0)],
        lambda x: x * 2,
        lambda x: np.sort(x),
        lambda x: np.asarray(x).copy(),
        lambda x: np.array([x[0], x[1]]),
        lambda x: np.frombuffer(x.tobytes(), np.float32),
        lambda x: np.frombuffer(memoryview(x), np.float32),
        lambda x: np.ndarray.copy(x),
        lambda x: np.array(x.tolist()),
        lambda x: np.array(len(str(x))),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: X[x.view(np.uint8)[0, 0] % 4],
        lambda x: x[[1, 0]],
        lambda x: tw.compare(x, x) and x,
        _into_a_plain_array,
        _hiding_the_refusal,
        _python_among_threads,
    ],
)
def test_what_looks_at_values_stays_in_python(function):
    replayed = Replayed(function)
    for x in (X, X, X, -X, 0 * X):
        assert replayed(x).tobytes() == function(x).tobytes()
    assert replayed.refusals


def test_a_kernel_cannot_write_where_python_could_read():
    from tiletwin._formats.cast import _Cast

    def function(x):
        plain = np.zeros(x.size, np.float32)
        _Cast.of(BF16, "nearest", False)(plain, x.ravel())
        return plain

    with pytest.raises(UnrecordableError, match="without like="):
        record(function, [X])


def test_a_replay_keeps_no_converted_copy_of_a_weight():
    weight = tw.testing.random((512, 1024))
    with pytest.raises(UnrecordableError, match="large constant"):
        record(lambda x: Composer(DEVICE, threads=1).matmul(x, weight), [weight[:1, :512]])


def test_a_marked_step_sees_each_calls_values_and_may_raise():
    @as_one_step
    def checked(x, limit):
        if x.max() > limit:
            raise tw.InputError("too large")
        return np.sort(x)

    def function(x):
        return cast(checked(cast(x, BF16).T, 100)[::2], BF16)

    replayed = replay_of(function, X)
    with pytest.raises(tw.InputError, match="too large"):
        replayed(X * 1000)
    assert_same_words(replayed(X), function(X))
    with pytest.raises(tw.TiletwinError, match="another shape"):
        replay_of(as_one_step(np.unique), X)(X)


def test_python_runs_only_until_a_layout_is_recorded():
    calls = []
    replayed = Replayed(lambda x: calls.append(x.shape) or cast(x, BF16))
    for seed in range(6):
        x = tw.testing.random((8, 8), seed=seed)
        for view in (x, x.T, x[:3]):
            assert_same_words(replayed(view), cast(view, BF16))
    assert (len(calls), replayed.refusals) == (9, set())


def _chain():
    """Hundreds of short stages, each of which needs all of the last."""
    unit, weight = Composer(DEVICE, threads=5), tw.prepare(tw.testing.random((320, 320)) / 18, DEVICE)
    x = tw.testing.random((1, 320), seed=3)
    step = record(lambda x: x.__setitem__(..., unit.matmul(x, weight)), [x])
    chain, expected = Replay.joined([(step, [0])] * 200), x
    assert chain.threads == 5
    for _ in range(200):
        expected = unit.matmul(expected, weight)
    assert np.isfinite(expected).all()
    assert expected.any()

    def run(_=None):
        y = x.copy()
        chain.run([y.ctypes.data])
        return y

    return run, expected


def test_threads_share_a_replay_and_its_helpers():
    run, expected = _chain()
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(run, range(6)):
            assert_same_words(result, expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_after_a_fork():
    run, expected = _chain()
    run()
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(run()))
    child.start()
    assert_same_words(results.get(timeout=120), expected)
    child.join()


def test_helpers_go_back_to_sleep_after_ctrl_c(monkeypatch):
    came, left, assist = threading.Event(), threading.Event(), runner.assist
    monkeypatch.setattr(runner, "assist", lambda *shared: (came.set(), assist(*shared), left.set()))

    def interrupted():
        assert came.wait(60)
        time.sleep(0.01)
        assert not left.is_set()
        raise KeyboardInterrupt

    shared = record(lambda x: run_all([x.copy, x.copy], 2), [X])
    with pytest.raises(KeyboardInterrupt):
        Replay.joined([(shared, [0]), (Replay.calling(interrupted), [])]).run([X.ctypes.data])
    assert left.wait(60)
