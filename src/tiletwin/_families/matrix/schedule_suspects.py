"""The orders of K that `diagnose` tries: those that cuBLAS, CUTLASS and Triton are known to use."""

from tiletwin._devices.settings import Change, crossed, each
from tiletwin._families.matrix.device import MatrixDevice
from tiletwin._families.matrix.schedule_settings import SCHEDULE
from tiletwin._families.matrix.shader_cores import FMA
from tiletwin._ops.op_call import OpCall
from tiletwin._parallel import ceil_div

_K_STEPS = (32, 64, 128)
_SLICED = {"k_lanes": 2, "lane_run": 32}
_MOST_ROWS_ON_CORES = 16


def _splits(depth: int, k: int, counts: tuple[int, ...], steps: tuple[int, ...]) -> list[Change]:
    """One for each distinct length of slice."""
    by_length: dict[int, Change] = {}
    for step in (k, *steps):
        for count in counts:
            if (length := ceil_div(depth, count * step) * step) < depth:
                by_length.setdefault(length, {"split_k": count} | ({"split_step": step} if step != k else {}))
    return list(by_length.values())


def _on_matrix_unit(depth: int, k: int, device: MatrixDevice) -> list[Change]:
    narrow = ("bf16", "fp16") if device.dtype not in ("bf16", "fp16") else (device.dtype,)
    running = crossed([{"split_merge": "running"}], each("partial_dtype", narrow))
    merges = [{}, *running, *each("partial_dtype", narrow)]
    counts = (*range(2, 17), 24, 32, 64, 128)
    splits = _splits(depth, k, counts, _K_STEPS)
    promotions = each("promote_every", (every for every in (16, 32, 64, 128, 256, 512, 1024) if every < depth))
    found = [
        *promotions,
        *crossed(splits, [*merges, *each("partial_dtype", ("fp32", "bf16", "fp16"))]),
        *crossed(_splits(depth, k, (2, 3, 4, 8), ()), promotions),
        *crossed([{}, *crossed(_splits(depth, 64, counts[:7], ()), [{"split_step": 64}], merges)], [_SLICED]),
    ]
    tiles = [{"split_k": ceil_div(depth, step), "split_step": step} for step in (16, *_K_STEPS, 256) if step < depth]
    found += crossed(tiles, each("split_merge", ("running", "carried")), each("partial_dtype", ("bf16", "fp16")))
    for step in _K_STEPS:  # a short step that is whole instructions changes nothing
        if depth % k:
            whole_steps = crossed(_splits(depth, step, counts[:7], ()), [{"split_step": step}], merges)
            found += crossed([{}, *whole_steps], [{"short_first": step}])
        ragged = [
            x for x in _splits(depth, 8, counts[:7], ()) if ceil_div(depth, 8 * x["split_k"]) * 8 % k or depth % k
        ]
        found += crossed(ragged, [{"split_step": 8, "short_first": step}], merges)
    return found


def _on_cores(depth: int, is_one_line: bool) -> list[Change]:
    """cuBLAS's kernels for a few rows, and its many for one."""
    found = [{}, *crossed(each("k_lanes", (2, 4)), each("promote_every", (None, 128, 256)))]
    if is_one_line:
        lanes = each("k_lanes", (count for count in (2, 4, 8, 16, 32, 128) if count < 2 * depth))
        merges, chunks = each("lane_merge", (None, "halving")), (x for x in (4, 8, 16, 32, 64, 128) if x < depth)
        runs = each("lane_run", (None, 1, 2, 4, 8))
        found += crossed(lanes, runs, merges, each("promote_every", (None, *chunks)))
    return crossed([{"instruction": FMA, "accumulate": None}], found)


def schedules(call: OpCall, device: MatrixDevice, k: int) -> list[Change]:
    """The plain one comes first. `k` is the shortest instruction's."""
    depth, fewest = call.depth, min(call.shape[1:])
    found = [{}, *_on_matrix_unit(depth, k, device)]
    if fewest <= _MOST_ROWS_ON_CORES and device.dtype in ("bf16", "fp16", "fp32", "fp64"):
        found += _on_cores(depth, fewest == 1)
    if device.preset and device.promote_every:  # the preset would put the promotion back
        found.append({"use_fast_accum": True})
    if call.addends():  # a separate kernel adds them to the stored product
        found += crossed([{"split_k": 1}], each("partial_dtype", ("bf16", "fp16")))
    if "c" in call.arguments:
        found += crossed([{"c_after_sum": not device.c_after_sum}], found)
    return crossed([dict.fromkeys(key for key in SCHEDULE if key != "unstaged")], found)
