import os

import pytest
from models import random_models

import tiletwin as tw
from tiletwin.ggml._library import find_llama

from support import missing

os.environ["GGML_NO_BACKTRACE"] = "1"  # or else an abort in ggml starts gdb


@pytest.fixture(scope="session")
def llama_prefix():
    try:
        return find_llama().parents[1]
    except tw.TiletwinError:
        missing("llama.cpp, which make test installs")


@pytest.fixture(scope="session")
def files(llama_prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    llamas = {kind: random_models.llama(folder / f"{kind}.gguf", kind) for kind in ("F32", "F16", "Q8_0", "Q4_0")}
    llamas |= {f"{x} experts": random_models.llama(folder / f"{x}-experts.gguf", x, experts=4) for x in ("F32", "Q8_0")}
    return llamas | {"rwkv6": random_models.rwkv6(folder / "rwkv6.gguf")}
