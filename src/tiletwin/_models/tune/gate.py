"""Gates on a model's predictions, such as `kl<=0.01,top1>=0.95`."""

import math
import re

from tiletwin._errors import InputError
from tiletwin._models.comparison import Predictions
from tiletwin._scoring.gates import parse_gate

_SPELLINGS = {r"\bkl[_-]divergence\b": "kl", r"\btop[_-]?1([_-]agreement)?\b": "top1"}


class ModelGate:
    def __init__(self, text: str) -> None:
        spelled = str(text).lower()
        for pattern, name in _SPELLINGS.items():
            spelled = re.sub(pattern, name, spelled)
        self._conditions = parse_gate(spelled, ("kl", "top1"), example="kl<=0.01,top1>=0.95")
        for condition in self._conditions:
            if condition.metric == "kl" and not (condition.relation[0] == "<" and condition.limit >= 0):
                raise InputError(f'kl takes an upper limit in nats, as in "kl<=0.01", not {condition}.')
            if condition.metric == "top1" and not (condition.relation[0] != "<" and 0 <= condition.limit <= 1):
                raise InputError(f'top1 takes a least fraction of the tokens, as in "top1>=0.95", not {condition}.')

    def holds(self, scores: Predictions) -> bool:
        """A run that overflows passes no gate."""
        values = {"kl": scores.kl_divergence, "top1": scores.top1_agreement}
        return math.isfinite(values["kl"]) and all(x.admits(values[x.metric]) for x in self._conditions)

    def __str__(self) -> str:
        return ",".join(map(str, self._conditions))
