"""Device files: the TOML format in which users describe units, and in which the built-in chips are kept."""

from __future__ import annotations

import dataclasses
import functools
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from tiletwin._devices.base import Chip
from tiletwin._devices.evidence import BASES, Evidence
from tiletwin._devices.settings import Setting, count, flag, integer, one_of, word
from tiletwin._errors import DeviceError, unknown
from tiletwin._families.matrix.mnemonics import parse_instruction
from tiletwin._families.matrix.modes import SWITCHES, MatrixChip, Mode
from tiletwin._families.matrix.products import ChipProduct
from tiletwin._families.matrix.sheet import SHEET_KEYS, read_sheet
from tiletwin._formats.catalogue import SCALE_FORMATS, UNIT_FORMATS, Format, Rounding, find_format, find_rounding
from tiletwin._units.matrix.rule import Rule
from tiletwin._units.matrix.rules import RULES

FORMAT_VERSION = 1
LARGEST_FILE = 2**20

_CHIP_KEYS = (
    *("format_version", "name", "vendor", "products", "extends", "best_evidence", "nan", "source"),
    *("mode", "series", "settings", "sheet"),
)
_SERIES_KEYS = ("capability", "threads_per_sm", "lacks", "targets", "products")
_MODE_KEYS = (
    *("inputs", "mixed", "accumulate", "c_dtype", "scale_dtype", "scale_block"),
    *("rule", "instructions", "k", "evidence", "when", "longest_k", "mixed_evidence", "source"),
)
_INSTRUCTION_KEYS = ("name", "k", "evidence", "mixed_evidence")
# By a parameter's type. The others are integers, or a choice of words.
_RULE_READERS: dict[object, Callable[[object], object]] = {
    bool: flag,
    Rounding: find_rounding,
    Format | None: find_format,
}
_BASIS = one_of(*BASES)
RULE_KEYS = frozenset(item.name for rule in RULES.values() for item in dataclasses.fields(rule))

Table = dict[str, Any]


@contextmanager
def _within(place: object) -> Iterator[None]:
    try:
        yield
    except DeviceError as error:
        raise type(error)(f"{place}: {error}") from None


def _table(value: object, keys: tuple[str, ...] | None = None) -> Table:
    if not isinstance(value, Mapping):
        raise DeviceError(f"Expected a table, not {value!r}.")
    table = {word(key).replace("-", "_"): item for key, item in value.items()}
    if len(table) < len(value):
        raise DeviceError(f"A key is given twice, in different spellings, among {', '.join(value)}.")
    for key in table:
        if keys is not None and key not in keys:
            raise DeviceError(unknown("key", key, keys))
    return table


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _read(table: Table, key: str, read: Callable[[object], Any], default: object = None) -> Any:
    if key not in table:
        return default
    with _within(key):
        return read(table[key])


def _require(table: Table, *keys: str) -> None:
    if missing := [key for key in keys if table.get(key, []) == []]:
        raise DeviceError(f"{' and '.join(missing)} must be given.")


@functools.cache
def _readers(kind: type[Rule]) -> dict[str, Callable[[object], object]]:
    def reader(hint: object) -> Callable[[object], object]:
        return _RULE_READERS.get(hint, one_of(*get_args(hint)) if get_origin(hint) is Literal else integer)

    hints = get_type_hints(kind)
    return {item.name: reader(hints[item.name]) for item in dataclasses.fields(kind)}


def _rule(table: Table) -> Rule:
    kind = RULES[_read(table, "rule", one_of(*RULES), "aligned")]
    _table(table, (*_MODE_KEYS, *_readers(kind)))
    _require(table, *(item.name for item in dataclasses.fields(kind) if item.default is dataclasses.MISSING))
    return kind(**{key: _read(table, key, read) for key, read in _readers(kind).items() if key in table})


def _unit_format(name: object) -> Format:
    return find_format(name, UNIT_FORMATS)


def _when(value: object) -> tuple[tuple[str, tuple[Setting, ...]], ...]:
    return tuple((key, tuple(map(SWITCHES[key], _listed(x)))) for key, x in _table(value, tuple(SWITCHES)).items())


def read_modes(table: Table, source: str) -> Iterator[Mode]:
    """One `[[mode]]` table, which lists every instruction and length that share a rule."""
    rule = _rule(table)
    _require(table, "inputs")
    accumulate = _read(table, "accumulate", _unit_format, rule.accumulators[0])
    mode = functools.partial(
        Mode,
        inputs=_read(table, "inputs", lambda names: tuple(map(_unit_format, _listed(names)))),
        mixed=_read(table, "mixed", flag, False),
        accumulate=accumulate,
        c_format=_read(table, "c_dtype", _unit_format, accumulate),
        scale=_read(table, "scale_dtype", lambda name: find_format(name, SCALE_FORMATS)),
        scale_block=_read(table, "scale_block", count),
        rule=rule,
        when=_read(table, "when", _when, ()),
        longest_k=_read(table, "longest_k", count),
    )
    for entry in _listed(table.get("instructions") or "mma.sync"):
        details = table | _table({"name": entry} if isinstance(entry, str) else entry, _INSTRUCTION_KEYS)
        _require(details, "name")
        instruction = parse_instruction(details["name"])
        basis = _read(details, "evidence", _BASIS, "document")
        evidence = mixed = Evidence(basis, str(table.get("source", source)))
        if (mixed_basis := _read(details, "mixed_evidence", _BASIS, basis)) != basis:
            mixed = Evidence(mixed_basis, f"{evidence.source}; no capture mixes formats")
        for k in _listed(details.get("k") or instruction.k or rule.block):
            length = _read({"k": k}, "k", count)
            yield mode(instruction=instruction.family, k=length, evidence=evidence, mixed_evidence=mixed)


def _capability(value: object) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d\d?)\.(\d)", word(value))):
        raise DeviceError(f"Expected a version such as 8.6, not {value!r}.")
    return int(match[1]), int(match[2])


def _series(table: Table) -> list[ChipProduct]:
    """One `[[series]]` table: the products that share a compiler's target, and then that target's names."""
    shared = ChipProduct("", None, _read(table, "capability", _capability), _read(table, "threads_per_sm", count))
    shared = dataclasses.replace(shared, lacks=tuple(map(word, _listed(table.get("lacks", [])))))
    _read(table, "products", _table)
    products = []
    for name, entry in table.get("products", {}).items():
        with _within(name):
            details = _table(entry if isinstance(entry, Mapping) else {"sms": entry}, ("sms", "also"))
            also = tuple(map(str, _listed(details.get("also", []))))
            products.append(dataclasses.replace(shared, name=word(name), sms=_read(details, "sms", count), also=also))
    return products + [(products or [shared])[0].called(word(name)) for name in _listed(table.get("targets", []))]


def _inherited(table: Table, parent: MatrixChip) -> Iterable[Mode]:
    """A chip that is only taken to equal its parent says so, and cannot claim more than `best_evidence`."""
    if (best := _read(table, "best_evidence", _BASIS)) is None:
        return parent.modes

    def capped(evidence: Evidence) -> Evidence:
        return Evidence(max(evidence.basis, best, key=BASES.index), str(table.get("source", evidence.source)))

    return (
        dataclasses.replace(mode, evidence=capped(mode.evidence), mixed_evidence=capped(mode.mixed_evidence))
        for mode in parent.modes
    )


def _matrix_chip(table: Table, identity: Chip, parent: Chip | None) -> MatrixChip:
    modes: list[Mode] = []
    for number, entry in enumerate(_listed(table.get("mode", [])), 1):
        with _within(f"mode {number}"):
            modes += read_modes(_table(entry), str(table.get("source", "a device file")))
    with _within("series"):
        catalogue = [x for entry in _listed(table.get("series", [])) for x in _series(_table(entry, _SERIES_KEYS))]
    inherited = parent if isinstance(parent, MatrixChip) else None
    if not modes and not inherited:
        raise DeviceError("The file needs at least one [[mode]] table, or extends.")
    return MatrixChip(
        name=identity.name,
        vendor=identity.vendor,
        products=(*identity.products, *(product.name for product in catalogue)),
        aliases=tuple((text, product.name) for product in catalogue for text in product.also),
        catalogue=tuple(catalogue) or (inherited.catalogue if inherited else ()),
        modes=(*modes, *(_inherited(table, inherited) if inherited else ())),
        sheet=_read(table, "sheet", lambda sheet: read_sheet(_table(sheet, SHEET_KEYS))),
        nan=_read(table, "nan", one_of("ones", "quiet"), inherited.nan if inherited else "quiet"),
    )


def read_device_file(path: Path, find_chip: Callable[[object], Chip]) -> tuple[MatrixChip, Table]:
    """The chip that a file describes, and the settings that it makes."""
    with _within(path):
        try:
            if path.stat().st_size > LARGEST_FILE:
                raise DeviceError(f"A device file may hold at most {LARGEST_FILE} bytes.")
            table = _table(tomllib.loads(path.read_text("utf-8-sig")))
        except OSError as error:
            raise DeviceError(f"Cannot read the device file: {error.strerror}.") from None
        except DeviceError:
            raise
        except (ValueError, RecursionError) as error:
            raise DeviceError(f"This is not valid TOML in UTF-8: {error}.") from None
        if (version := _read(table, "format_version", count, 1)) > FORMAT_VERSION:
            raise DeviceError(
                f"format_version is {version}, but this tiletwin reads up to {FORMAT_VERSION}. Upgrade tiletwin."
            )
        _table(table, _CHIP_KEYS)
        parent = _read(table, "extends", find_chip)
        identity = Chip(
            name=word(table.get("name", parent.name if parent else path.stem)),
            vendor=str(table.get("vendor", parent.vendor if parent else "")),
            products=tuple(map(word, _listed(table.get("products", [])))),
        )
        return _matrix_chip(table, identity, parent), _read(table, "settings", _table, {})
