"""Damage to the cache of compiled kernels costs time, and nothing else."""

import numba
import pytest

from tiletwin._simd import cached_on_disk


def triple(x):
    return 3 * x


def flip_a_byte(data):
    at = data.index(b"ELF") + 100 if b"ELF" in data else len(data) // 2
    return data[:at] + bytes([data[at] ^ 255]) + data[at + 1 :]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-40], flip_a_byte])
def test_a_damaged_entry_is_compiled_again(tmp_path, monkeypatch, suffix, damage):
    def was_cached():
        function = cached_on_disk(numba.njit(triple))
        assert function(5) == 15
        return bool(function.stats.cache_hits)

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [was_cached(), was_cached()] == [False, True]
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [was_cached(), was_cached()] == [False, True]
