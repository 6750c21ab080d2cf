"""A GGML backend, so that llama.cpp runs its models on an emulated device."""

from tiletwin.ggml._backend import Backend
from tiletwin.ggml._convert import gguf_file
from tiletwin.ggml._model import Model, register
from tiletwin.ggml._shim import build_shim
from tiletwin.ggml._tune import tune

__all__ = ["Backend", "Model", "build_shim", "gguf_file", "register", "tune"]
