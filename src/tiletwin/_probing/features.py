"""A fitted unit's arithmetic under the same keys for every rule."""

from tiletwin._devices.settings import Setting
from tiletwin._probing.hypothesis import Hypothesis
from tiletwin._units.matrix.unit import LONGEST_INSTRUCTION


def features_of(hypothesis: Hypothesis) -> dict[str, Setting | None]:
    """None marks what the rule does not have, or what the formats cannot show."""
    unit, rule, facts = hypothesis.unit, hypothesis.unit.rule, hypothesis.unit.rule.facts
    add_c = facts.get("add_c", "first")
    if hypothesis.promote_every:
        add_c = "end" if hypothesis.promote_every > LONGEST_INSTRUCTION else "last"
    features: dict[str, Setting | None] = {
        "rule": rule.name,
        "block": unit.block,
        "k": None if add_c == "end" else hypothesis.promote_every or unit.k,
        "sum_format": unit.accumulate.name,
        "align_bits": facts.get("align_bits"),
        "align_rounding": facts.get("align_rounding", "truncate") if rule.aligns else None,
        "normalise_products": facts.get("normalise_products", False) if rule.aligns else None,
        "rounding": facts.get("rounding", "nearest"),
        "result_bits": facts.get("result_bits") or unit.accumulate.fraction_bits,
        "add_c": add_c,
        "order": facts.get("order", "forward" if unit.block == 1 else "together"),
        "flush_inputs": unit.flushes_inputs,
        "flush_c": unit.flushes_c,
        "flush_results": unit.flushes_results,
        "floor": facts.get("floor"),
    }
    if unit.scale:
        features |= {"scale_dtype": unit.scale.name, "scale_block": unit.scale_block, "run": facts["run"]}
    return features | {
        key: value if isinstance(value, int) else str(value)
        for key, value in rule.keys.items()
        if key not in features and key != "flush_subnormals"
    }
