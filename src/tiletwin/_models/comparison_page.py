"""A model's comparison as one HTML page."""

import math

from tiletwin._models.comparison import Comparison
from tiletwin._report.page import Page

_MOST_CAVEATS = 40
_WORST_TOKENS = 8


def comparison_page(result: Comparison) -> Page:
    worst = result._worst()
    blame = f" The layer that adds the most error is {worst[0].name}." if worst else ""
    page = Page("Model comparison", f"{result.subject} against {result.baseline}.{blame}")
    page.fields("Scores", result._fields())
    if found := result.divergence:
        page.verdict(found._summary(), is_bad=found.verdict == "differ", is_doubtful=found.verdict == "assumed")
        page.fields("Bits", found._fields(_MOST_CAVEATS))

    ranks = {name: f"rank {rank}; " for rank, name in enumerate(result.ranking, 1)}
    rows = [
        (x.name, x.token_isolated, f"{x.token_isolated:.2e} ({ranks.get(x.name, '')}{x.token_accumulated:.2e} in all)")
        for x in result.layers
    ]
    page.bars(
        "Error by layer",
        rows,
        note="The mean of the tokens' relative errors when both sides' layers are given the same input. "
        "The figure in brackets includes all that came before.",
    )
    texts = [token.text for token in result.tokens]
    lengths = [len(layer.by_token) for layer in result.layers]
    if length := len(texts) or max(lengths, key=lengths.count, default=0):
        lines = [(layer.name, layer.by_token) for layer in result.layers if len(layer.by_token) == length]
        page.layer_map("Error by layer and token", lines, texts)
    if result.tokens:
        page.tokens("Error by token", [(token.text, token.kl_divergence, token.agrees) for token in result.tokens])
        by_error = sorted(
            enumerate(result.tokens), key=lambda x: -math.inf if math.isnan(x[1].kl_divergence) else -x[1].kl_divergence
        )
        largest = [
            (f"{index}: {token.text!r}", token.kl_divergence, f"{token.kl_divergence:.3g}")
            for index, token in by_error[:_WORST_TOKENS]
            if token.kl_divergence
        ]
        if largest:
            page.bars("The largest KL divergences", largest)
    run = result.report
    page.fields("Ops", [(op, _counts(result, op)) for op in run.ops["device"] | run.ops["cpu"]])
    return page


def _counts(result: Comparison, op: str) -> str:
    run = result.report
    counts = [
        f"{run.ops[key][op]} on the {place}"
        for key, place in (("device", "device"), ("cpu", "CPU"))
        if op in run.ops[key]
    ]
    return "; ".join([*counts, *["approximate"] * (op in run.approximate), *run.rejected.get(op, ())])
