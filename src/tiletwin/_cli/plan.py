"""`tiletwin plan`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tiletwin._cli import options
from tiletwin._cli.estimate import Calibration, Keywords, duration, print_shares, read_keywords
from tiletwin._cli.output import print_fields, print_json, print_table, print_text

if TYPE_CHECKING:
    from tiletwin._timing.planning.search import Plan, PlanSearch, Replanning


def _print_phases(plans: dict[str, Plan], slower: Sequence[str] = ()) -> None:
    names = dict.fromkeys(name for found in plans.values() for name in found.phases)
    rows = [
        (name, *(f"{found.phases.get(name, 0):,.0f}" for found in plans.values()), "regression" * (name in slower))
        for name in names
    ]
    print_table(("phase", *plans, ""), rows)


def _print_search(search: PlanSearch[Any]) -> None:
    best, space = search.plans[0], search.space
    rows = []
    for number, found in enumerate(search.plans, 1):
        behind = f"{found.cycles / best.cycles - 1:+.1%}" + " tie" * search.ties_with_best(found)
        costs = (f"{found.cycles:,.0f}", duration(found.seconds), f"{found.peak_bytes:,}")
        rows.append((number, found.plan, *costs, behind * (number > 1)))
    print_table(("", "plan", "predicted cycles", "time", "peak bytes", "against the best"), rows)
    print_text()
    _print_phases({f"plan {number}": found for number, found in enumerate(search.plans, 1)})
    print_text()
    print_fields(
        [
            ("tie", f"closer than the model's error of {space.error:.1%}"),
            ("budget", f"{space.budget:,} bytes"),
            ("searched", ", ".join(f"{count:,} {name}" for name, count in search.counts.items())),
            *[("note", note) for note in space.notes],
        ]
    )


def _print_change(change: Replanning) -> None:
    old, new = change.old_choice, change.new_choice
    print_text()
    if old.plan == new.plan:
        print_text("Both calibrations choose the same plan.")
        return
    print_fields(
        [
            ("old choice", old.plan),
            ("new choice", new.plan),
            ("predicted gain", f"{change.predicted_gain:.1%} under the new calibration" + ", a tie" * change.tie),
            ("predicted loss", f"{change.loss_if_old_is_right:.1%} if the old calibration is the right one"),
        ]
    )
    print_text()
    _print_phases({"old choice": old, "new choice": new}, change.slower_phases)


def plan(
    workload: Annotated[str, typer.Argument(metavar="WORKLOAD", help="gemm, mlp or siglip.")],
    device: options.DeviceText,
    keywords: Keywords = None,
    top: Annotated[int, typer.Option(metavar="N", min=1, max=100, help="Plans to show.")] = 5,
    trace: Annotated[str | None, typer.Option(metavar="PLAN", help="Say what became of this plan.")] = None,
    calibration: Calibration = None,
    against: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An old calibration to compare with, or the word shipped.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Search the plans of a GEMM or an MLP, as in: plan mlp m=729 k=1152 n=4304 budget=400KiB --device ipu21"""
    from tiletwin._devices import lookup
    from tiletwin._timing.calibration import load
    from tiletwin._timing.planning.request import read_space
    from tiletwin._timing.planning.search import PlanSearch, change

    def searched(source: Path | None) -> PlanSearch[Any]:
        return PlanSearch(read_space(workload, chosen, read_keywords(keywords), load(source)), top)

    chosen = lookup.device(device)
    search = searched(calibration)
    traced = search.trace(trace) if trace else None
    changed = change(searched(None if str(against) == "shipped" else against), search) if against else None
    if as_json:
        space = search.space
        plans = [found.as_dict() | {"tie": search.ties_with_best(found)} for found in search.plans]
        about = {"device": chosen, "error": space.error, "budget": space.budget, "notes": space.notes}
        print_json({**about, "plans": plans, "searched": search.counts, "trace": traced, "change": changed})
        return
    _print_search(search)
    if traced:
        print_text(f"\nThe traced plan is {traced.fate}: {traced.reason}.")
        if traced.priced:
            print_shares("its phases", traced.priced.phases)
    if changed:
        _print_change(changed)
