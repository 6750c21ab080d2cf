"""Arrays as users really save them."""

import os
import pickle
import tracemalloc
from argparse import Namespace

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import tiletwin as tw

from support import assert_same_bits

X = tw.testing.random((3, 4), seed=1)
CSV = "\n".join(",".join(map(str, row)) for row in X) + "\n"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, data):
    with open(name, "wb") as file:
        file.write(data.encode() if isinstance(data, str) else data)
    return name


def read(name):
    with open(name, "rb") as file:
        return file.read()


def test_byte_order_fortran_order_and_letter_case():
    np.save("x.npy", np.asfortranarray(X.astype(">f4")))
    os.rename("x.npy", "a:b.NPY")
    assert_same_bits(tw.load("a:b.NPY"), X)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (ml_dtypes.bfloat16, ""),
        (ml_dtypes.float8_e5m2, ":format=e5m2"),
        (ml_dtypes.float8_e4m3fn, ":format=e4m3"),
    ],
)
def test_small_floats_in_npy(dtype, options):
    np.save("x.npy", X.astype(dtype))
    assert_same_bits(tw.load(f"x.npy{options}"), X.astype(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_torch_and_safetensors(dtype):
    tensor = torch.from_numpy(X).to(dtype)
    torch.save(torch.nn.Parameter(tensor), "one.pt")
    torch.save({"layer": {"w": tensor, "b": tensor[0]}, "step": 3}, "many.pt")
    safetensors.torch.save_file({"w": tensor}, "one.safetensors")
    for source in ("one.pt", "many.pt:layer.w", "one.safetensors", "one.safetensors:w"):
        assert_same_bits(tw.load(source), tensor.float())


def test_npz_key_and_bit_patterns():
    np.savez_compressed("x.npz", x=X, words=X.astype(ml_dtypes.bfloat16).view(np.uint16))
    assert_same_bits(tw.load("x.npz:x"), X)
    assert_same_bits(tw.load("x.npz:words,format=bf16"), X.astype(ml_dtypes.bfloat16))
    with pytest.raises(tw.InputError, match="2 arrays: x, words"):
        tw.load("x.npz")


def test_raw_binary():
    write("x.bin", X.astype(">f4").tobytes("F"))
    assert_same_bits(tw.load("x.bin:shape=3x4,format=fp32,byteorder=big,order=F"), X)


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\N{BYTE ORDER MARK}" + CSV.replace("\n", "\r\n") + "\r\n,,,\r\n",
        CSV.replace(",", ";").replace(".", ","),
        CSV.replace(",", "\t").replace("\n", "\n\n"),
        CSV.replace(",", "   "),
        "# from savetxt\n" + CSV.replace(",", " , "),
        "Layer 3 output, 2026\n\nA,B,C,D\n" + CSV,
        ",0,1,2,3\n" + "".join(f"{i},{line}\n" for i, line in enumerate(CSV.split())),
        "".join(f'"{line}",\n'.replace(",", '","', 3) for line in CSV.split()),
    ],
)
def test_csv_as_people_save_it(text):
    loaded = tw.load(write("x.CSV", text))
    assert loaded.dtype == np.float32
    assert_same_bits(loaded, X)


def test_csv_keeps_digits_that_float32_would_lose():
    assert tw.load(write("x.csv", "0.1234567890123,1\n"))[0, 0] == 0.1234567890123


def test_recipes_share_a_stream_as_a_script_would():
    from tiletwin._files.sources import load_all

    torch.manual_seed(7)
    loaded = load_all("torch.rand:shape=3x40,seed=7,format=bf16", "torch.randn:shape=40x2")
    assert_same_bits(loaded[0], torch.rand(3, 40, dtype=torch.bfloat16).float())
    assert_same_bits(loaded[1], torch.randn(40, 2))


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("x.npy", b"", "empty"),
        ("x.npy", b"1,2,3,4,5,6", "does not start as"),
        (
            "x.npy",
            b"\x93NUMPY\1\0\x50\0" + b"{'descr':'<f4','fortran_order':False,'shape':(999999,999999)}".ljust(80),
            "limit",
        ),
        ("x.bin", b"1234", "state the shape and format"),
        ("x.bin:shape=2x2,format=bf16", b"1234", "need 8 bytes"),
        ("x.csv", "1,2\n3\n", "Line 2 has 1 values"),
        ("x.csv", "1,2,3\n4,,6\n", "Line 2, column 2: the value is missing"),
        ("x.csv", "1,x\n3,4\n", "Line 1, column 2: 'x' is not a number"),
        ("x.csv", "0,1\n0.5,2\n", "header=true"),
        ("x.csv", "1,234;2\n", "decimal=comma"),
        ("x.csv", "a,b\n", "no numbers"),
        ("x.csv", "1,2".encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_file(name, contents, message):
    write(name.partition(":")[0], contents)
    with pytest.raises(tw.InputError, match=message):
        tw.load(name)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.npy", np.save),
        ("x.npz", np.savez),
        ("x.pt", lambda name, x: torch.save(torch.from_numpy(x), name)),
        ("x.safetensors", lambda name, x: safetensors.torch.save_file({"x": torch.from_numpy(x)}, name)),
    ],
)
def test_truncated_file(name, save):
    save(name, X)
    with pytest.raises(tw.InputError, match="truncated"):
        tw.load(write(name, read(name)[:-30]))


def test_untyped_bytes_need_a_format():
    np.save("x.npy", X.astype(ml_dtypes.float8_e4m3fn))
    with pytest.raises(tw.InputError, match="format=e4m3"):
        tw.load("x.npy")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_pickles_are_never_executed():
    np.save("x.npy", np.array([MakesAFolder()]))
    torch.save(MakesAFolder(), "x.pt")
    write("y.pt", pickle.dumps(MakesAFolder(), 2))
    for name in ("x.npy", "x.pt", "y.pt"):
        with pytest.raises(tw.InputError, match="never loaded"):
            tw.load(name)
    assert not os.path.exists("ran")


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("name", ["pytorch_model.bin", "m.ckpt", "m.pt", "m.pth.tar"])
def test_checkpoints_by_any_name(name, zipped, protocol):
    x = torch.from_numpy(X)
    tagged = x.bfloat16()
    tagged.note = "an attribute"
    state = {
        "first": x.half(),
        "view": x.T[1:, ::2],
        "tagged": tagged,
        "one": x[1, 2],
        "wide": x.double()[:1].expand(2, 4),
    }
    saved = {"state_dict": state, "settings": Namespace(rate=np.float64(3)), "trap": MakesAFolder()}
    torch.save(saved, name, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    for key, tensor in state.items():
        assert_same_bits(tw.load(f"{name}:state_dict.{key}"), tensor.double())
    with pytest.raises(tw.InputError, match=r"argparse\.Namespace.*never loaded"):
        tw.load(f"{name}:settings")
    assert not os.path.exists("ran")


def test_tensors_that_are_not_plain_are_refused_or_resolved():
    x = torch.from_numpy(X)
    torch.save({"sparse": x.to_sparse(), "negated": x._neg_view(), "meta": x.to("meta"), "numpy": X}, "m.pt")
    assert_same_bits(tw.load("m.pt:negated"), -X)
    for source in ("m.pt:sparse", "m.pt:meta", "m.pt:numpy"):
        with pytest.raises(tw.InputError, match="dense tensor"):
            tw.load(source)
    with pytest.raises(tw.InputError, match="Pick one"):
        tw.load("m.pt")


def test_gguf_tensors():
    blocks = np.zeros((2, 34), np.uint8)  # Q8_0: a scale in fp16, and 32 integers
    blocks[:, :2], blocks[:, 2:] = np.array([0.25], np.float16).view(np.uint8), np.arange(64).reshape(2, 32)
    writer, kinds = gguf.GGUFWriter("m.gguf", "llama"), gguf.GGMLQuantizationType
    writer.add_tensor("w", X)
    writer.add_tensor("bf16", X.astype(ml_dtypes.bfloat16).view(np.uint8), raw_dtype=kinds.BF16)
    writer.add_tensor("q", blocks, raw_dtype=kinds.Q8_0)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    assert_same_bits(tw.load("m.gguf:w"), X)
    assert_same_bits(tw.load("m.gguf:bf16"), X.astype(ml_dtypes.bfloat16))
    assert_same_bits(tw.load("m.gguf:q"), np.arange(64).reshape(2, 32) / 4)
    with pytest.raises(tw.InputError, match="truncated"):
        tw.load(write("m.gguf", read("m.gguf")[:-60]) + ":q")


@pytest.mark.parametrize("key", ["/layer/0/out", "dense/kernel:0", "a,b", "c:\\d"])
def test_keys_that_look_like_paths(key):
    np.savez("k.npz", **{key: X, "other": X + 1})
    assert_same_bits(tw.load(f"k.npz:{key}"), X)


def test_a_file_is_known_by_its_contents():
    np.savez("x.npz", x=X)
    assert_same_bits(tw.load(write("x.npy", read("x.npz"))), X)
    safetensors.torch.save_file({"w": torch.from_numpy(X)}, "weights.sft")
    assert_same_bits(tw.load("weights.sft:w"), X)
    with pytest.raises(tw.InputError, match="not a NumPy, PyTorch"):
        tw.load(write("m.h5", b"\x89HDF\r\n") + ":w")


@pytest.mark.parametrize(("name", "save"), [("m.safetensors", safetensors.torch.save_file), ("m.pt", torch.save)])
def test_a_small_tensor_costs_little_memory(name, save):
    small = torch.from_numpy(X).to(torch.float8_e4m3fn)
    save({"large": torch.zeros(2**22), "small": small}, name)
    tw.load(f"{name}:small")
    tracemalloc.start()
    loaded, (_, peak) = tw.load(f"{name}:small"), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_same_bits(loaded, small.float())
    assert peak < 2**20


def test_two_fp4_codes_in_a_byte():
    pairs, values = np.array([[0x21, 0xF7]], np.uint8), np.array([[0.5, 1, 6, -6]])
    np.save("x.npy", pairs)
    write("x.bin", pairs.tobytes())
    for source in ("x.npy:format=fp4", "x.bin:format=fp4,shape=1x2", "x.bin:format=fp4,shape=1x4"):
        with pytest.raises(tw.InputError, match="packed=low"):
            tw.load(source)
    tensor = torch.from_numpy(pairs).view(torch.float4_e2m1fn_x2)
    torch.save(tensor, "x.pt")
    safetensors.torch.save_file({"x": tensor}, "x.safetensors")
    for source in ("x.npy:format=fp4,packed=low", "x.bin:format=fp4,shape=1x4,packed=low", "x.pt", "x.safetensors"):
        assert_same_bits(tw.load(source), values)
    assert_same_bits(tw.load("x.npy:format=fp4,packed=high"), values[:, [1, 0, 3, 2]])
    with pytest.raises(tw.InputError, match="6 bits"):
        tw.load("x.npy:format=e3m2")
