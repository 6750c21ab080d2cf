"""Gives a trace the part of each GGML op that does not depend on how the tokens were cut into batches."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import numpy as np

from tiletwin._arrays import Array
from tiletwin._devices.base import Device
from tiletwin._models.overrides import Site
from tiletwin._models.trace import OpTrace

_MOVES = frozenset({"CPY", "CONT", "DUP", "CONCAT", "REPEAT", "FILL"})
_OWN_ROWS = {"MUL_MAT": 1, "MUL_MAT_ID": 1, "FLASH_ATTN_EXT": 0, "ROPE": 0, "RWKV_WKV6": 0}
"""The operand that has a row for each token. The others are weights, the cache, a mask or a state."""
_Notices = list[Callable[[], None]]
"""What the trace is told of an op just before the op itself."""


class GraphWatcher:
    def __init__(self, trace: OpTrace) -> None:
        self._trace = trace
        self._notices: _Notices = []
        self._scores: list[tuple[Site, list[Array], Array, _Notices]] = []
        """Attention's ops before its softmax. They also score later tokens, which only a larger batch has."""

    def resolved(self, name: str, device: Device) -> None:
        self._notices.append(partial(self._trace.resolved, name, device))

    def approximated(self, device: Device) -> None:
        self._notices.append(partial(self._trace.approximated, device))

    def launched(self, choices: Mapping[str, object], assumed: Collection[str]) -> None:
        self._notices.append(partial(self._trace.launched, choices, assumed))

    def _add(self, site: Site, operands: Sequence[object], result: Array, notices: _Notices, is_padded: bool) -> None:
        for tell in notices:
            tell()
        self._trace.add(site, operands, result, is_padded=is_padded)

    def saw(self, site: Site, operands: Sequence[object], result: Array) -> None:
        notices, self._notices = self._notices, []
        if site.op in _MOVES:
            return
        first = operands[_OWN_ROWS.get(site.op, 0)]
        assert isinstance(first, np.ndarray)
        if site.op == "SOFT_MAX" and len(operands) > 1 and isinstance(mask := operands[1], np.ndarray):
            for at, inputs, scores, used in self._scores:
                self._add(at, inputs, np.where(mask[:, :, : result.shape[2]] > -np.inf, scores, 0), used, True)
            self._scores.clear()
            self._add(site, [], result, notices, True)
        elif site.op == "MUL_MAT" and site.name.endswith(".kq"):
            self._scores = [(site, [first.copy()], result.copy(), notices)]
        elif self._scores and result.shape == self._scores[0][2].shape:
            self._scores.append((site, [], result.copy(), notices))
        else:
            self._scores.clear()  # their softmax was the CPU's
            if site.op == "RWKV_WKV6":  # the state follows the tokens' rows
                result = result[:, :, : first.shape[1]]
            self._add(site, [first] if site.op in _OWN_ROWS else operands, result, notices, False)
