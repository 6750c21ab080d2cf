"""Searches the hypotheses for one that gives every answer seen.

There are billions, so the search leans on two things. A dot that has refuted one hypothesis usually refutes
its neighbours, and is tried first. And a refutation names the choices that could be to blame, so the search
jumps back past all the others (conflict-directed backjumping; Prosser, 1993).
"""

import itertools
import random
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from tiletwin._errors import DeviceError
from tiletwin._formats.catalogue import FP32
from tiletwin._probing.dots import Dot, Formats, same_value
from tiletwin._probing.hypothesis import Hypothesis
from tiletwin._probing.space import BETWEEN_BLOCKS, Option, RuleSpace, bystanders, families

# Work is counted in products of the plain model, not in seconds, so that the outcome is the same everywhere.
_WORK_PER_FAMILY = 150_000
_WORK_IN_ALL = 900_000
_WITH_SCALES = 4  # a dot must then span blocks to tell anything
_WORK_PER_DOT = 3
_SPOT_CHECKS = 3


class _Answer(NamedTuple):
    dot: Dot
    result: float
    bystanders: frozenset[str]


class _OutOfWorkError(Exception):
    pass


class RuleSearch:
    def __init__(self, formats: Formats, group: int | None, step: int = 1) -> None:
        self.formats, self.group, self.step = formats, group, step
        self.answers: dict[Dot, float] = {}
        self.runners_up: list[Hypothesis] = []
        """Those that got past the refuters of their time, and then met a new one."""
        self._all: list[_Answer] = []
        self._refuters: list[_Answer] = []
        self._work = self._limit = 0

    def learn(self, answers: dict[Dot, float]) -> None:
        self.answers |= answers
        self._all += (_Answer(dot, result, bystanders(dot, self.formats)) for dot, result in answers.items())
        self._all.sort(key=lambda answer: (-len(answer.bystanders - BETWEEN_BLOCKS), len(answer.dot.a)))

    def run(self) -> Hypothesis | None:
        factor = _WITH_SCALES if self.formats.scale else 1
        for family in self._families():
            if self._work > factor * _WORK_IN_ALL:
                break
            self._limit = min(self._work + factor * _WORK_PER_FAMILY, factor * _WORK_IN_ALL)
            try:
                found = _Descent(self, family).choose(0, family.fixed)
            except _OutOfWorkError:
                continue
            if isinstance(found, Hypothesis):
                return found
        return None

    def cannot_tell(self, hypothesis: Hypothesis, choice: str, other: object) -> bool:
        """Whether another value of one parameter would give every answer too."""
        try:
            variant = hypothesis.with_rule(**{choice: other})
        except DeviceError:  # no unit could have that value
            return False
        telling = (answer for answer in (*self._refuters, *self._all) if choice not in answer.bystanders)
        return all(same_value(variant.predict(answer.dot), answer.result) for answer in telling)

    def _families(self) -> Iterator[RuleSpace]:
        fmt = self.formats.accumulate
        own = families(self.formats, fmt, self.group, self.step, self.answers)
        # Libraries sum in fp32, and only then round to a narrow result. Most do so in a plain chain.
        wide = iter(()) if fmt.holds(FP32) else families(self.formats, FP32, self.group, self.step, self.answers)
        return itertools.chain(itertools.islice(wide, 2), own, wide)

    def agrees(self, hypothesis: Hypothesis, answer: _Answer) -> bool:
        self._work += len(answer.dot.a) + _WORK_PER_DOT
        if self._work > self._limit:
            raise _OutOfWorkError
        return same_value(hypothesis.predict(answer.dot), answer.result)


class _Descent:
    """The search of one family. Level n makes its n-th choice."""

    def __init__(self, search: RuleSearch, family: RuleSpace) -> None:
        self.search, self.family = search, family
        self.names = list(family.choices)
        # What stands in, at each level, for the choices that are not made yet.
        self.defaults: list[Option] = [
            {key: value for name in self.names[level:] for key, value in family.choices[name][0].items()}
            for level in range(len(self.names) + 1)
        ]
        self.refuters: list[list[tuple[_Answer, set[int]]]] = [[] for _ in self.defaults]
        for answer in search._refuters:
            self._file(answer)
        self.unseen = deque(search._all)
        self.spot_checks: dict[int, Iterator[_Answer]] = {}

    def _blame(self, answer: _Answer) -> set[int]:
        is_short = len(answer.dot.a) <= self.family.together
        idle = answer.bystanders | {"layout"} if is_short else answer.bystanders - BETWEEN_BLOCKS
        return {level for level, name in enumerate(self.names) if name not in idle}

    def _file(self, answer: _Answer) -> set[int]:
        """Keep a refuter at the level where the last choice that matters to it has been made."""
        blame = self._blame(answer)
        self.refuters[max(blame, default=-1) + 1].append((answer, blame))
        return blame

    def choose(self, level: int, made: Option) -> Hypothesis | set[int]:
        """A hypothesis that fits, or else the levels whose choices are to blame."""
        if (verdict := self._test(level, made)) is not None:
            return verdict
        blame: set[int] = set()
        options = self.family.choices[self.names[level]]
        for option in options:
            outcome = self.choose(level + 1, made | option)
            if isinstance(outcome, Hypothesis) or level not in outcome:
                return outcome
            blame |= outcome
        if len(options) > _SPOT_CHECKS:
            self._seek_earlier_refuter(level, made)
        return blame - {level}

    def _seek_earlier_refuter(self, level: int, made: Option) -> None:
        """Every option has failed, so the fault may lie higher up, where one dot would have shown it."""
        if level not in self.spot_checks:
            decided = [answer for answer in self.search._all if max(self._blame(answer), default=-1) < level]
            self.spot_checks[level] = itertools.cycle(random.Random(0).sample(decided, len(decided)))
        if hypothesis := self._build(level, made):
            for answer in itertools.islice(self.spot_checks[level], _SPOT_CHECKS):
                if not self.search.agrees(hypothesis, answer):
                    self.search._refuters.append(answer)
                    self._file(answer)
                    return

    def _build(self, level: int, made: Option) -> Hypothesis | None:
        try:
            return Hypothesis.build(self.search.formats, **self.defaults[level], **made)
        except DeviceError:  # the options do not go together
            return None

    def _test(self, level: int, made: Option) -> Hypothesis | set[int] | None:
        refuters, complete = self.refuters[level], level == len(self.names)
        if not (refuters or complete):
            return None
        hypothesis = self._build(level, made)
        if hypothesis is None:
            return set(range(level))
        for place, (answer, blame) in enumerate(refuters):
            if not self.search.agrees(hypothesis, answer):
                refuters.insert(0, refuters.pop(place))
                return blame
        if not complete:
            return None
        for _ in range(len(self.unseen)):  # go on from the last refuter, since its like lie next to it
            answer = self.unseen[0]
            self.unseen.rotate(-1)
            if not self.search.agrees(hypothesis, answer):
                self.search._refuters.append(answer)
                self.search.runners_up.append(hypothesis)
                return self._file(answer)
        return hypothesis
