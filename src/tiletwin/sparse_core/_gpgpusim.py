"""Reads the options of a `gpgpusim.config` that have a counterpart here."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from tiletwin._devices.settings import Reader
from tiletwin._errors import DeviceError, NotModelledError
from tiletwin.sparse_core._config import Config, read_named, whole
from tiletwin.sparse_core._text_files import read_small_text

# Each parameter's option, and its place in that option's list.
_DIRECT = {
    "schedulers": ("gpgpu_num_sched_per_core", 0),
    "policy": ("gpgpu_scheduler", 0),
    "sub_core": ("gpgpu_sub_core_model", 0),
    "fetch_width": ("gpgpu_inst_fetch_throughput", 0),
    "collector_units": ("gpgpu_operand_collector_num_units_gen", 0),
    "collector_in_ports": ("gpgpu_operand_collector_num_in_ports_gen", 0),
    "collector_out_ports": ("gpgpu_operand_collector_num_out_ports_gen", 0),
    "register_banks": ("gpgpu_num_reg_banks", 0),
    "register_ports": ("gpgpu_reg_file_port_throughput", 0),
    "writeback_width": ("gpgpu_pipeline_widths", 10),
    "int_latency": ("ptx_opcode_latency_int", 0),
    "int_interval": ("ptx_opcode_initiation_int", 0),
    "fp32_latency": ("ptx_opcode_latency_fp", 3),
    "fp32_interval": ("ptx_opcode_initiation_fp", 3),
    "wmma_latency": ("ptx_opcode_latency_tesnor", 0),  # GPGPU-Sim's own spelling
    "wmma_interval": ("ptx_opcode_initiation_tensor", 0),
    "shared_latency": ("gpgpu_smem_latency", 0),
    "shared_banks": ("gpgpu_shmem_num_banks", 0),
    "shared_bytes": ("gpgpu_shmem_size", 0),
}
_SPECIALISED = "gpgpu_enable_specialized_operand_collector"
_ONLY_MODELLED = {"gpgpu_tensor_core_avail": 1, _SPECIALISED: 0, "gpgpu_max_insn_issue_per_warp": 1}
_PORT_PLACES = 0, 2, 4, 5, 7, 9, 11, 12  # the issue and dispatch ports of the FP32, integer, memory and tensor units
_ONE_PER_SCHEDULER = ("gpgpu_num_int_units", "gpgpu_num_sp_units")
_SECTOR_BYTES = 32

_OPTION = re.compile(r'-([\w:]+)\s+("[^"]*"|(?!-[A-Za-z])\S+(?:(?<=[,:])[ \t]+\S+)*)')
_WORD = re.compile(r"\S+")


class _Options:
    """As in GPGPU-Sim, `#` starts a comment, quotes may span lines, and the last of two values wins."""

    def __init__(self, text: str) -> None:
        self._found: dict[str, tuple[int, list[str]]] = {}
        text = re.sub("#.*", "", text)
        position, line = 0, 1
        while word := _WORD.search(text, position):
            line += text.count("\n", position, word.start())
            option = _OPTION.match(text, word.start())
            if not option:
                raise DeviceError(f"Line {line}: expected an option and its value, not {word[0][:60]!r}.")
            self._found[option[1].lower()] = line, re.split("[,:]", option[2].strip('"'))
            line += option[0].count("\n")
            position = option.end()

    def __contains__(self, name: str) -> bool:
        return name in self._found

    def read(self, name: str, place: int, reader: Reader) -> Any:
        line, values = self._found[name]
        if place >= len(values):
            raise DeviceError(f"Line {line}, -{name}: expected at least {place + 1} values, not {len(values)}.")
        return read_named(f"Line {line}, -{name}", reader, values[place])

    def number(self, name: str, default: int, place: int = 0, least: int = 1) -> int:
        return int(self.read(name, place, whole(least, 1 << 20))) if name in self else default

    def clock(self, place: int, default: int) -> int:
        """In whole megahertz."""
        if "gpgpu_clock_domains" not in self:
            return default
        return int(self.read("gpgpu_clock_domains", place, lambda text: whole(1, 1 << 20)(str(text).partition(".")[0])))


def _chip(options: _Options) -> dict[str, int]:
    """The figures that several options make up. An option that is absent has the V100's value."""
    core_clock, l2_clock, dram_clock = options.clock(0, 1132), options.clock(2, 1132), options.clock(3, 850)
    channels = options.number("gpgpu_n_mem", 32)
    slices = channels * options.number("gpgpu_n_sub_partition_per_mchannel", 2)
    sets, line, ways = (options.number("gpgpu_cache:dl2", size, place) for place, size in enumerate((32, 128, 24), 1))
    bus = options.number("gpgpu_dram_buswidth", 16) * options.number("gpgpu_n_mem_per_ctrlr", 1)
    transfers = options.number("dram_data_command_freq_ratio", 2)
    return {
        "sms": options.number("gpgpu_n_clusters", 80) * options.number("gpgpu_n_cores_per_cluster", 1),
        "l2_bytes": slices * sets * line * ways,
        "l2_bandwidth": round(slices * _SECTOR_BYTES * l2_clock / core_clock),
        "dram_bandwidth": round(channels * bus * transfers * dram_clock / core_clock),
    }


def _require_modelled(options: _Options) -> None:
    schedulers = options.number("gpgpu_num_sched_per_core", Config().schedulers)
    if "gpgpu_operand_collector_num_units_sp" in options and _SPECIALISED not in options:
        raise NotModelledError(f"Specialised collector units are not modelled. Set -{_SPECIALISED} 0.")
    for name, modelled in (_ONLY_MODELLED | dict.fromkeys(_ONE_PER_SCHEDULER, schedulers)).items():
        if (value := options.number(name, modelled, least=0)) != modelled:
            reason = ", one for each scheduler" if name in _ONE_PER_SCHEDULER else ""
            raise NotModelledError(f"-{name} {value} is not modelled. It must be {modelled}{reason}.")
    for place in _PORT_PLACES:
        if options.number("gpgpu_pipeline_widths", schedulers, place, least=0) != schedulers:
            raise NotModelledError(
                f"Value {place + 1} of -gpgpu_pipeline_widths must be {schedulers}, one port for each scheduler."
            )


def _tensor_units(options: _Options) -> int:
    """The file counts those of the whole SM."""
    schedulers = options.number("gpgpu_num_sched_per_core", Config().schedulers)
    units = options.number("gpgpu_num_tensor_core_units", schedulers, least=0)
    if not units or units % schedulers:
        raise NotModelledError(
            f"-gpgpu_num_tensor_core_units {units} is not modelled. Each of {schedulers} schedulers needs as many."
        )
    return units // schedulers


def _config(options: _Options) -> Config:
    if not any(name in options for name, _ in _DIRECT.values()):
        raise DeviceError("It sets none of GPGPU-Sim's pipeline options, such as -gpgpu_num_sched_per_core.")
    _require_modelled(options)
    readers = {item.name: item.metadata["read"] for item in dataclasses.fields(Config)}
    settings: dict[str, Any] = _chip(options) | {"tensor_units": _tensor_units(options)}
    for key, (name, place) in _DIRECT.items():
        if name in options:
            settings[key] = options.read(name, place, readers[key])
    return Config(**settings)


def read_gpgpusim(path: str | os.PathLike[str]) -> Config:
    """The machine that a `gpgpusim.config` describes. Parameters that the file does not set keep their defaults."""
    try:
        return _config(_Options(read_small_text(Path(path))))
    except DeviceError as error:
        raise type(error)(f"{path}: {error}") from None
