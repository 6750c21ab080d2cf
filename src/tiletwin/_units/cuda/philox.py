"""PyTorch's random numbers on a CUDA card: Philox4x32-10, dealt to a grid of threads whose size is the card's."""

from dataclasses import dataclass

import numpy as np

from tiletwin._arrays import Array
from tiletwin._formats.cast import cast
from tiletwin._formats.catalogue import FP32, Format
from tiletwin._parallel import ceil_div
from tiletwin._simd import Buffer, CompiledKernel, Emitter, LaneKernel, Value, fma, joined
from tiletwin._simd.kernel import LANES
from tiletwin._units.cuda import maths, mufu

_BLOCK = 256
_WORD = 0xFFFFFFFF
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


@dataclass(frozen=True)
class _Philox(CompiledKernel):
    def emit(self, program: Emitter, words: Buffer, state: Buffer) -> None:
        """Fill (draw, word, thread), from the seed and the first draw's counter."""
        seed, first = state.at(0).load(), state.at(1).load()
        lanes = joined([seed.like(lane) for lane in range(LANES)])
        with program.loop(0, words.shape[0]) as draw, program.loop(0, words.shape[2], LANES) as thread:
            counter = (first + draw.view(np.uint64)).broadcast(LANES)
            a, b, c, d = counter & _WORD, counter >> 32, lanes + thread.view(np.uint64), lanes.like(0)
            for turn in range(10):
                low_key, high_key = seed + turn * _KEY_STEPS[0], (seed >> 32) + turn * _KEY_STEPS[1]
                p, q = (a & _WORD) * _MULTIPLIERS[0], (c & _WORD) * _MULTIPLIERS[1]
                a, b, c, d = q >> 32 ^ b ^ low_key, q, p >> 32 ^ d ^ high_key, p
            for index, word in enumerate((a, b, c, d)):
                (words.at(draw, index) + thread).store(word.astype(np.uint32))


def _up_to(top: float, word: Value) -> Value:
    """Above 0, and at most `top`."""
    step = float(np.float32(top)) * 2.0**-32
    return fma(word.astype(np.float32), step, step / 2)


@dataclass(frozen=True)
class _Uniform(LaneKernel):
    def compute(self, word: Value) -> Value:
        return _up_to(1, word)


@dataclass(frozen=True)
class _BoxMuller(LaneKernel):
    wave: str

    def compute(self, first: Value, second: Value) -> Value:
        radius = (maths.log(_up_to(1, first)) * -2).sqrt()
        return radius * maths.FUNCTIONS[self.wave](mufu.in_turns(_up_to(2 * np.pi, second)))


@dataclass
class PhiloxStream:
    """The state of `torch.Generator("cuda")`. Draws are flat float32 arrays of fp32, bf16 or fp16 values."""

    seed: int
    resident_threads: int
    """The card's SMs times the threads that one holds."""
    offset: int = 0
    """As `torch.Generator.get_offset` gives it: a multiple of 4."""

    def uniform(self, count: int, fmt: Format = FP32, low: float = 0, high: float = 1) -> Array:
        """`uniform_`, and so `rand`."""
        start, stop = cast(np.array([low, high], np.float32), fmt)
        draws = _Uniform.of().apply(np.float32, self.words(count))
        values = cast(maths.evaluate("fma", draws, cast(np.array([stop - start]), fmt), np.array([start])), fmt)
        values[values == stop] = start
        return values

    def normal(self, count: int, fmt: Format = FP32, mean: float = 0, std: float = 1) -> Array:
        """`normal_`, and so `randn`."""
        words = self._launch(count)
        draws = np.empty(words.shape, np.float32)
        for index, wave in enumerate(("mufu.sin", "mufu.cos")):
            draws[:, index::2] = _BoxMuller.of(wave).apply(np.float32, words[:, 0::2], words[:, 1::2])
        return cast(maths.evaluate("fma", draws.ravel()[:count], *np.array([std, mean], np.float32)), fmt)

    def words(self, count: int) -> Array:
        """One of 32 bits for each element, as `randint` takes them."""
        return self._launch(count).ravel()[:count]

    def dropout(self, x: Array, p: float, fmt: Format = FP32) -> tuple[Array, Array]:
        """The result and the mask of `native_dropout`, for 0 < p < 1 and x in the order of its memory."""
        # A thread takes the widest vector that divides the count. With two elements, it wastes half of each draw.
        width = int(np.gcd(x.size, 16 // fmt.storage.itemsize))
        if width == 1 or not x.size:
            words = self._launch(x.size)
        else:
            rounds = ceil_div(x.size, width * self._threads(x.size))
            words = self._launch(x.size, rounds * ceil_div(width, 4))
            words = words.reshape(rounds, -1, words.shape[2])[:, :width].swapaxes(1, 2)
        keep = np.float32(1 - p)
        mask = (_Uniform.of().apply(np.float32, words.ravel()[: x.size]) < keep).reshape(x.shape)
        with np.errstate(all="ignore"):
            return cast(np.asarray(cast(x, fmt) * mask * (1 / keep)), fmt), mask

    def _threads(self, count: int) -> int:
        return _BLOCK * min(ceil_div(count or 1, _BLOCK), self.resident_threads // _BLOCK)

    def _launch(self, count: int, draws: int | None = None) -> Array:
        """The words (draw, word, thread) of a launch on `count` elements. The offset moves on by its usual draws."""
        threads = self._threads(count)
        usual = ceil_div(count, 4 * threads)
        words = np.empty((draws or usual, 4, threads), np.uint32)
        _Philox.of()(words, np.array([self.seed, self.offset // 4], np.uint64))
        self.offset = (self.offset + 4 * usual) % 2**64
        return words
