"""One run of a model: which device each op gets, and the record of what ran where."""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tiletwin._devices import lookup
from tiletwin._devices.base import Device
from tiletwin._devices.scaling import ADVICE
from tiletwin._errors import InputError
from tiletwin._files.atomic import replacing
from tiletwin._formats.cast import widen
from tiletwin._models.overrides import OverridesLike, Site, read_overrides
from tiletwin._models.report import Copies, MatmulKind, MemoryUse, RunReport, Saved, predict_time
from tiletwin._models.schedules import read_schedules
from tiletwin._models.watcher import Watcher
from tiletwin._ops.family import family_of
from tiletwin._ops.geometry import Arguments
from tiletwin._ops.op import Op
from tiletwin._parallel import thread_count

SAVED_VERSION = 1


class SiteProduct(NamedTuple):
    site: Site
    device: Device
    """Resolved."""
    dtype: np.dtype[Any]
    """Of the left operand, as it arrived."""
    batch: int
    m: int
    k: int
    n: int


class Ledger:
    def __init__(
        self,
        device: lookup.DeviceLike,
        overrides: OverridesLike = None,
        save: str | Iterable[str] = (),
        save_to: str | os.PathLike[str] = ".",
        threads: int | None = None,
        schedules: str | os.PathLike[str] | None = None,
    ) -> None:
        self.device = lookup.device(device)
        self.hosting = family_of(self.device).hosting
        self.threads = thread_count(threads)
        self.schedules = {} if schedules is None else read_schedules(Path(schedules))
        self._overrides = read_overrides(overrides, self.device)
        self._to_save, self._folder = [save] if isinstance(save, str) else list(save), Path(save_to)
        self._saved: dict[tuple[Site, str], Saved] = {}
        self._matched: set[str] = set()
        self.rejected: defaultdict[str, set[str]] = defaultdict(set)
        self.why_approximate: defaultdict[str, set[str]] = defaultdict(set)
        self.watcher: Watcher | None = None
        self.memory: MemoryUse | None = None
        self.keeps_sites = False
        """Whether `site_products` are counted, which would slow every small product."""
        self.approximations = 0
        """Rises with each step that is marked approximate."""
        self.reset_counts()

    def reset_counts(self) -> None:
        self.on_device: Counter[str] = Counter()
        self.on_cpu: Counter[str] = Counter()
        self.approximate: set[str] = set()
        self.exact_calls: Counter[str] = Counter()
        """Of the ops in `approximate`, where a frontend tells one call from another."""
        self.assumed: set[str] = set()
        self.misfits: dict[str, str] = {}
        """By place, how an operand first lay beyond the range of an fp8 format with no scale."""
        self.copies: Counter[str] = Counter()
        self.matmuls: Counter[MatmulKind] = Counter()
        self.site_products: Counter[SiteProduct] = Counter()

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        kept = dict(vars(self))
        self.reset_counts()
        try:
            yield
        finally:
            vars(self).update(kept)

    def count(self, op: str, doubts: Collection[str]) -> None:
        """One call on the device, with the reasons why its bits may not be the card's."""
        self.on_device[op] += 1
        self.exact_calls[op] += not doubts
        if doubts:
            self.approximate.add(op)
            self.why_approximate[op].update(doubts)

    def _selects(self, selector: str, site: Site) -> bool:
        if is_match := site.matches(selector):
            self._matched.add(selector)
        return is_match

    def device_at(self, site: Site) -> Device | None:
        """Later overrides win. None means the CPU."""
        settings: dict[str, object] = {}
        on_cpu = False
        for override in self._overrides:
            if self._selects(override.selector, site):
                on_cpu = override.settings is None
                settings.update(override.settings or {})
        return None if on_cpu else self.device.replace(**settings)

    def wants_inputs(self, site: Site) -> bool:
        return sum(self._selects(selector, site) for selector in self._to_save) > 0

    def save(self, site: Site, op: Op, arguments: Arguments, device: Device) -> None:
        """Keep the first call of each kind that a site makes."""
        if (site, op.name) in self._saved:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the folder {self._folder}: {error.strerror}.") from None
        path = self._folder / (re.sub(r"[^\w.]+", "_", f"{site.name or 'model'}.{site.op}.{op.name}") + ".npz")
        arrays = {
            name: x if x.dtype == bool else widen(x) for name, x in arguments.items() if isinstance(x, np.ndarray)
        }
        with replacing(path) as stream:
            np.savez(stream, allow_pickle=False, format_version=SAVED_VERSION, **arrays)
        places = {name: f"{path}:{name}" for name in arrays}
        values = {**arguments, **places}
        in_order = [str(values.pop(name)) for name in takewhile(arguments.__contains__, op.operands)]
        words = ["tiletwin", "explain", op.name, "--device", str(device)]
        for name, value in values.items():
            if value != op.defaults.get(name):
                text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
                words += [f"--{name.replace('_', '-')}", *[text] * (value is not True)]
        has_negative = any(word.startswith("-") for word in in_order)  # which would be read as an option
        words = [*words, "--", *in_order] if has_negative else [*words[:3], *in_order, *words[3:]]
        self._saved[site, op.name] = Saved(str(path), shlex.join(words))

    @property
    def ops(self) -> dict[str, dict[str, int]]:
        return {"device": dict(self.on_device.most_common()), "cpu": dict(self.on_cpu.most_common())}

    def _warnings(self) -> list[str]:
        if not self.misfits:
            return []
        (place, beyond), *others = self.misfits.items()
        more = f" So it is in {len(others)} more {'places' if others[1:] else 'place'}." * bool(others)
        return [f"In {place}, {beyond}.{more} {ADVICE}"]

    def report(self) -> RunReport:
        selectors = [override.selector for override in self._overrides] + self._to_save
        inexact = sum(self.on_device[op] - self.exact_calls[op] for op in self.approximate)
        return RunReport(
            device=self.device,
            ops=self.ops,
            rejected={op: sorted(reasons) for op, reasons in self.rejected.items()},
            approximate=sorted(self.approximate),
            assumed=sorted(self.assumed),
            copies=Copies(**self.copies),
            matmul_time=predict_time(self.matmuls),
            saved=list(self._saved.values()),
            unused_selectors=[selector for selector in selectors if selector not in self._matched],
            warnings=self._warnings(),
            calls={"exact": self.on_device.total() - inexact, "approximate": inexact},
            why_approximate={op: sorted(reasons) for op, reasons in self.why_approximate.items()},
            memory=self.memory,
        )
