"""A model and its context in libllama, on the CPU or on a backend."""

import ctypes
import functools
import re
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int32, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.settings import word
from tiletwin._errors import InputError, TiletwinError, unknown
from tiletwin.ggml._backend import Backend
from tiletwin.ggml._chat import as_chat
from tiletwin.ggml._interrupts import call_with_callbacks
from tiletwin.ggml._library import Library, TensorStruct, find_llama

BATCH = 512
Observer = Callable[[str, Array], Array | None]
"""Given a layer's name and its output. What it returns takes the output's place."""

_C_TYPES = {"bool": c_bool, "float": c_float, "int32_t": c_int32, "uint32_t": c_uint32, "size_t": c_size_t}
_LAYER_OUTPUT = re.compile(rb"l_out-(\d+)")
_CACHE_TYPES = {"f32": 0, "f16": 1, "bf16": 30, "q8_0": 8, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "iq4_nl": 20}
_ERROR_LEVEL = 4
_ALL_F32 = 0
_errors: deque[str] = deque(maxlen=4)


@ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: int) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace").strip())


def capture_log() -> None:
    """Keep llama.cpp's errors for our messages, and drop its other chatter. Some comes as libggml starts."""
    path = find_llama()
    with suppress(OSError, AttributeError):  # load_library tells of a library that cannot be used
        ctypes.CDLL(str(path)).llama_log_set(_log, None)


def _struct(header: str, name: str) -> Any:
    """The parameter structs change from build to build, so they are read from the build's own header."""
    body = header.partition(f"struct {name} {{")[2].partition("}")[0]
    fields = []
    for kind, field in re.findall(r"\s*([^;]+?)\s*\b(\w+)\s*;", body):
        is_pointer = "*" in kind or kind.endswith("callback")
        fields.append((field, c_void_p if is_pointer else c_int if kind.startswith("enum") else _C_TYPES[kind]))
    return type(name, (ctypes.Structure,), {"_fields_": fields})


class _Api:
    def __init__(self, library: Library) -> None:
        assert library.path
        headers = [folder / "include/llama.h" for folder in library.path.parents[:3]]
        found = next(filter(Path.is_file, headers), None)
        if found is None:
            raise TiletwinError(f"llama.h was not found. It should be one of {', '.join(map(str, headers))}.")
        header = re.sub(r"//.*", "", found.read_text(encoding="utf-8"))
        model, context, self.Batch = (
            _struct(header, f"llama_{name}") for name in ("model_params", "context_params", "batch")
        )
        call, pointer = library.function, c_void_p
        self.quantise_defaults = call(
            "llama_model_quantize_default_params", _struct(header, "llama_model_quantize_params")
        )
        self.quantise = call("llama_model_quantize", c_uint32, c_char_p, c_char_p, pointer)
        call("llama_backend_init", None)()
        self.model_defaults = call("llama_model_default_params", model)
        self.context_defaults = call("llama_context_default_params", context)
        self.load = call("llama_model_load_from_file", pointer, c_char_p, model)
        self.new_context = call("llama_init_from_model", pointer, pointer, context)
        self.free_model, self.free_context = (call(name, None, pointer) for name in ("llama_model_free", "llama_free"))
        self.vocabulary, self.memory = (call(f"llama_{x}", pointer, pointer) for x in ("model_get_vocab", "get_memory"))
        self.trained_context = call("llama_model_n_ctx_train", c_int32, pointer)
        self.block_count = call("llama_model_n_layer", c_int32, pointer)
        self.token_count = call("llama_vocab_n_tokens", c_int32, pointer)
        self.clear = call("llama_memory_clear", None, pointer, c_bool)
        self.tokenize = call("llama_tokenize", c_int32, pointer, c_char_p, c_int32, pointer, c_int32, c_bool, c_bool)
        self.piece = call("llama_token_to_piece", c_int32, pointer, c_int32, pointer, c_int32, c_int32, c_bool)
        self.ends_text = call("llama_vocab_is_eog", c_bool, pointer, c_int32)
        self.first_token, self.last_token = (call(f"llama_vocab_{x}", c_int32, pointer) for x in ("bos", "eos"))
        self.template = call("llama_model_chat_template", c_char_p, pointer, c_char_p)
        self.chat = call("llama_chat_apply_template", c_int32, c_char_p, pointer, c_size_t, c_bool, pointer, c_int32)
        self.decode = call("llama_decode", c_int32, pointer, self.Batch)
        self.logits = call("llama_get_logits", POINTER(c_float), pointer)
        self.get_tensor, self.set_tensor = (
            call(f"ggml_backend_tensor_{name}", None, pointer, pointer, c_size_t, c_size_t) for name in ("get", "set")
        )


_api = functools.cache(_Api)


def write_in_float32(library: Library, source: Path, target: Path, threads: int) -> None:
    """The same weights, decoded. With these, the CPU no longer rounds activations to a weight's type."""
    api = _api(library)
    settings = api.quantise_defaults()
    settings.ftype, settings.allow_requantize, settings.nthread = _ALL_F32, True, threads
    _errors.clear()
    if api.quantise(bytes(source), bytes(target), ctypes.byref(settings)):
        raise InputError("; ".join(dict.fromkeys(_errors)))


def _cache_types(text: str, flash_attention: bool) -> tuple[int, int]:
    """The numbers of the keys' type and the values'."""
    names = [word(name) for name in str(text).split("/", 1)]
    for name in set(names) - _CACHE_TYPES.keys():
        raise InputError(unknown("cache type", name, list(_CACHE_TYPES)))
    if "q" in names[-1] and not flash_attention:
        raise InputError(
            f"llama.cpp holds values in {names[-1]} only with flash attention. Turn that on, or quantise the keys "
            f"alone, with {names[0]}/f16."
        )
    return _CACHE_TYPES[names[0]], _CACHE_TYPES[names[-1]]


class Llama:
    def __init__(
        self,
        library: Library,
        path: Path,
        backend: Backend | None,
        layers: int | None,
        context: int,
        threads: int,
        flash_attention: bool = False,
        cache_type: str = "f16",
    ) -> None:
        cache = _cache_types(cache_type, flash_attention)
        self._api = api = _api(library)
        self._backend, self._model, self._context = backend, None, None
        self._observer: Observer | None = None
        self._nodes: list[int] = []
        self._error: BaseException | None = None
        self._callback = ctypes.CFUNCTYPE(c_bool, c_size_t, c_bool, c_void_p)(self._on_node)

        settings = api.model_defaults()
        self._devices = (c_void_p * 2)(backend._device if backend else 0)
        settings.devices = ctypes.addressof(self._devices)
        # llama.cpp counts the output matmul as the first layer to offload.
        settings.n_gpu_layers = 0 if backend is None or layers == 0 else -1 if layers is None else layers + 1
        _errors.clear()
        self._model = self._checked(
            call_with_callbacks(api.load, bytes(path), settings), f"llama.cpp cannot load {path}"
        )
        self.block_count: int = api.block_count(self._model)
        if backend and layers:
            backend._first_block = max(self.block_count - layers, 0)
        self._vocabulary = api.vocabulary(self._model)
        self.context_length = min(context, api.trained_context(self._model) or context)

        settings = api.context_defaults()
        settings.n_ctx, settings.n_batch, settings.n_ubatch = self.context_length, BATCH, BATCH
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash_attention)  # never auto, so that every run has the same graph
        settings.type_k, settings.type_v = cache
        settings.cb_eval = ctypes.cast(self._callback, c_void_p)
        self._context = self._checked(
            call_with_callbacks(api.new_context, self._model, settings), f"llama.cpp cannot run {path}"
        )

    def _checked(self, outcome: Any, failure: str) -> Any:
        if self._backend:
            self._backend._raise_pending()
        error, self._error = self._error, None
        if error:
            raise error
        if not outcome:
            if not self._context:
                self.close()
            raise InputError(f"{failure}: {'; '.join(dict.fromkeys(_errors))}")
        return outcome

    def close(self) -> None:
        if self._context:
            self._api.free_context(self._context)
        if self._model:
            self._api.free_model(self._model)
        self._model = self._context = None

    def _on_node(self, address: int, is_question: bool, _: int) -> bool:
        """The scheduler asks of each node whether to stop after it, and calls again if so."""
        try:
            if is_question:
                self._nodes.append(address)
                return bool(self._observer and _LAYER_OUTPUT.fullmatch(TensorStruct.from_address(address).name))
            assert self._observer
            tensor = TensorStruct.from_address(address)
            values = np.empty(tensor.ne[::-1], np.float32)
            self._api.get_tensor(address, values.ctypes.data, 0, values.nbytes)
            replacement = self._observer(f"blk.{tensor.name.decode().removeprefix('l_out-')}", values)
            if replacement is not None:
                self._api.set_tensor(address, replacement.ctypes.data, 0, values.nbytes)
            return True
        except BaseException as error:
            self._error = self._error or error
            return False

    def tokenize(self, text: str, *, with_start: bool = True) -> list[int]:
        data = text.encode(errors="replace")
        tokens = (c_int32 * (3 * len(data) + 8))()
        return tokens[: self._api.tokenize(self._vocabulary, data, len(data), tokens, len(tokens), with_start, True)]

    def piece(self, token: int, *, special: bool = False) -> bytes:
        text = ctypes.create_string_buffer(abs(self._api.piece(self._vocabulary, token, None, 0, 0, special)))
        self._api.piece(self._vocabulary, token, text, len(text), 0, special)
        return text.raw

    def ends_text(self, token: int) -> bool:
        return bool(self._api.ends_text(self._vocabulary, token))

    def tokenize_chat(self, question: str) -> list[int]:
        template = self._api.template(self._model, None)
        if template and b"{" in template:
            ends = (find(self._vocabulary) for find in (self._api.first_token, self._api.last_token))
            texts = (self.piece(token, special=True).decode(errors="replace") if token >= 0 else "" for token in ends)
            return self.tokenize(as_chat(template.decode(errors="replace"), question, *texts), with_start=False)
        message = (c_char_p * 2)(b"user", question.encode(errors="replace"))  # a file may only name one, as chatml
        size = self._api.chat(template, message, 1, True, None, 0) if template else -1
        if size < 0:
            raise InputError("The model has no chat template that llama.cpp knows. Give the whole prompt as text.")
        text = ctypes.create_string_buffer(size + 1)
        self._api.chat(template, message, 1, True, text, len(text))
        return self.tokenize(text.raw[:size].decode())

    def forget(self) -> None:
        call_with_callbacks(self._api.clear, self._api.memory(self._context), True)
        if self._backend:
            self._backend._raise_pending()

    def decode(self, tokens: Sequence[int], *, every: bool = False, observer: Observer | None = None) -> Array:
        """The logits after the last of at most `BATCH` tokens, or after every one."""
        ids, wanted = np.array(tokens, np.int32), np.ones(len(tokens), np.int8)
        batch = self._api.Batch(n_tokens=len(ids), token=ids.ctypes.data, logits=wanted.ctypes.data if every else None)
        self._observer, self._nodes = observer, []
        _errors.clear()
        self._checked(call_with_callbacks(self._api.decode, self._context, batch) == 0, "llama.cpp could not decode")
        if self._backend:
            self._backend._count_on_cpu(self._nodes)
        shape = len(ids) if every else 1, self._api.token_count(self._vocabulary)
        return np.ctypeslib.as_array(self._api.logits(self._context), shape).copy()
