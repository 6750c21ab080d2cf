"""A fitted unit's arithmetic under the same keys for every rule."""

from tiletwin._devices.settings import Setting
from tiletwin._families.matrix.writing import rule_keys
from tiletwin._probing.hypothesis import Hypothesis
from tiletwin._units.matrix.rules import Aligned, FmaChain, LateC, Pairwise
from tiletwin._units.matrix.unit import LONGEST_INSTRUCTION


def _when_c_is_added(hypothesis: Hypothesis) -> str:
    rule = hypothesis.unit.rule
    if hypothesis.promote_every:
        return "end" if hypothesis.promote_every > LONGEST_INSTRUCTION else "last"
    return "late" if isinstance(rule, LateC) else "first" if isinstance(rule, FmaChain) else rule.add_c


def features_of(hypothesis: Hypothesis) -> dict[str, Setting | None]:
    """None marks what the rule does not have, or what the formats cannot show."""
    unit, rule = hypothesis.unit, hypothesis.unit.rule
    add_c = _when_c_is_added(hypothesis)
    aligns = isinstance(rule, Aligned | LateC)
    features: dict[str, Setting | None] = {
        "rule": str(rule_keys(rule)["rule"]),
        "block": unit.block,
        "k": None if add_c == "end" else hypothesis.promote_every or unit.k,
        "sum_format": unit.accumulate.name,
        "align_bits": getattr(rule, "align_bits", None),
        "align_rounding": getattr(rule, "align_rounding", "truncate") if aligns else None,
        "normalise_products": getattr(rule, "normalise_products", False) if aligns else None,
        "rounding": getattr(rule, "rounding", "nearest"),
        "result_bits": getattr(rule, "result_bits", None) or unit.accumulate.fraction_bits,
        "add_c": add_c,
        "order": rule.order if isinstance(rule, Pairwise) else "forward" if unit.block == 1 else "together",
        "flush_inputs": unit.flushes_inputs,
        "flush_c": unit.flushes_c,
        "flush_results": unit.flushes_results,
        "floor": getattr(rule, "floor", None),
    }
    others = rule_keys(rule).items()
    return features | {
        key: value if isinstance(value, int) else str(value)
        for key, value in others
        if key not in features and key != "flush_subnormals"
    }
