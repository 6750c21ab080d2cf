"""How much memory a model's weights take, and that they stay where they are."""

import gc
import mmap
import re
import shutil
import sys
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from models import random_models

import tiletwin as tw
from tiletwin.ggml._library import ElementType
from tiletwin.ggml._mapping import find_in_file
from tiletwin.ggml._memory import Rows

from support import assert_same_bits

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which file an address is in")


@pytest.mark.parametrize(
    ("device", "dtype", "size"),
    [
        ("h100:dtype=bf16", torch.bfloat16, 0),
        ("a100:preset=pytorch", torch.bfloat16, 0),
        ("a100:preset=pytorch,dtype=bf16", torch.float32, 2),
    ],
)
def test_pytorch_keeps_no_more_than_one_narrow_copy(device, dtype, size):
    layer, x = torch.nn.Linear(1024, 1024, dtype=dtype), torch.randn(2, 1024, dtype=dtype)
    expected = tw.linear(x, layer.weight.float(), layer.bias, device=device, dtype="bf16")
    with tw.torch.emulate(device):
        layer(x)
    with tw.torch.emulate(device), torch.no_grad():
        tracemalloc.start()
        result = layer(x)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        storage = weakref.ref(layer.weight.untyped_storage())
        del layer
        gc.collect()
        assert storage() is None
    assert_same_bits(result.float(), expected.to(dtype).float())
    assert size - 0.01 < held / 1024**2 < size + 0.3


def resident_bytes(path):
    sizes = re.findall(rf"(?s){re.escape(str(path))}\n.*?Rss: +(\d+) kB", Path("/proc/self/smaps").read_text())
    return 1024 * sum(map(int, sizes))


@needs_linux
@pytest.mark.usefixtures("llama_prefix")
@pytest.mark.parametrize(("dtype", "is_converted"), [("fp16", False), ("bf16", True)])
def test_ggml_holds_a_weight_once(tmp_path, monkeypatch, dtype, is_converted):
    path = random_models.llama(tmp_path / "model.gguf", "F16", width=1024, hidden=1024, shared_heads=4)
    device, size = f"h100:dtype={dtype}", path.stat().st_size
    with monkeypatch.context() as patch:
        patch.setattr("tiletwin.ggml._backend.find_in_file", lambda *_: None)
        with tw.ggml.Model(path, device, context=8) as model:
            expected = model.logits("Hi")
    tracemalloc.start()
    with tw.ggml.Model(path, device, context=8) as model:
        assert_same_bits(model.logits("Hi"), expected)
        copied, mapped = tracemalloc.get_traced_memory()[0] / size, resident_bytes(path) / size
    tracemalloc.stop()
    assert (round(copied), round(mapped)) == (is_converted, not is_converted)
    gc.collect()
    assert str(path) not in Path("/proc/self/maps").read_text()


@needs_linux
def test_a_file_is_never_written_to_and_never_mistaken(tmp_path):
    path, data = tmp_path / "a weight", np.arange(9000, dtype=np.float32)
    data.tofile(path)
    with path.open("rb") as stream:
        theirs = np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ, offset=mmap.PAGESIZE), np.uint8)
    store = Rows(ElementType("F32", 1, 4, None), (1, 1, 1, 100), 400)
    store.leave_in(find_in_file(theirs.ctypes.data + 8, 400))
    store.release()
    store.set(0, np.zeros(4, np.uint8))
    assert store.get(0, 400).tobytes() == bytes(4) + theirs[12:408].tobytes()
    assert path.read_bytes() == data.tobytes()

    assert find_in_file(data.ctypes.data, 400) is None
    Path(shutil.copy(path, tmp_path / "newer")).replace(path)
    assert find_in_file(theirs.ctypes.data, 400) is None
