"""A real card's digits, and a failing test traced to its cause. Neither needs PyTorch."""

from typing import Any

import numpy as np

from tiletwin._analysis.explain.attribution import explain
from tiletwin._demo.layer import CREDIT, operands
from tiletwin._ops.catalogue import find_op
from tiletwin._scoring.compare import compare
from tiletwin._tables import Block, Table

_A = [[0.83899, 0.54414, 3.3142e5], [-0.54414, 0.83899, 4.6909e6], [0, 0, 1]]
_B = [[0.83899, -0.54414, 2.2745e6], [0.54414, 0.83899, -4.116e6], [0, 0, 1]]
_PRINTED_BY_THE_CARD = [[0.99957, 0, 1078], [0, 0.99957, -914], [0, 0, 1]]
"""As PyTorch's issue 116966 reports it, to five digits."""
_TENSIX = "n150:preset=ttnn,core_grid=4x2"
_GATE = 0.9999


def a_cards_digits() -> tuple[list[Block], dict[str, Any]]:
    """As text, and as data."""
    matmul, a, b = find_op("matmul"), np.array(_A, np.float32), np.array(_B, np.float32)
    predicted = matmul.function(a, b, device="a100:preset=pytorch,allow_tf32=true")
    results = {"exact": matmul.reference(a, b), "tiletwin, a100": predicted, "the real card": _PRINTED_BY_THE_CARD}
    printed = {name: [" ".join(f"{x:7.5g}" for x in row) for row in result] for name, result in results.items()}
    agrees = printed["tiletwin, a100"] == printed["the real card"]
    script = [
        "torch.backends.cuda.matmul.allow_tf32 = True",
        *(f'{name} = torch.tensor({values}, device="cuda")' for name, values in (("a", _A), ("b", _B))),
        "print(a @ b)",
    ]
    blocks: list[Block] = [
        "1. What will the card print? A user of an NVIDIA card reported this product in PyTorch's issue 116966:",
        "\n".join(f"    {line}" for line in script),
        Table(list(printed), list(zip(*printed.values(), strict=True))),
        f"{'Every digit is' if agrees else 'These are NOT'} the card's. "
        "With PyTorch installed, the script runs unchanged:\n    tiletwin exec script.py --device a100",
    ]
    return blocks, {"predicted": predicted.tolist(), "card": _PRINTED_BY_THE_CARD, "agrees": agrees}


def a_failing_test() -> tuple[list[Block], dict[str, Any]]:
    """As text, and as data."""
    matmul, (x, w) = find_op("matmul"), operands()["matmul"]
    found = explain("matmul", x, w, device=_TENSIX)
    assert found.remedy
    mended = compare(matmul.reference(x, w), matmul.function(x, w, device=found.remedy))
    settings = found.device.settings
    change = ",".join(f"{key}={value}" for key, value in found.remedy.settings.items() if settings.get(key) != value)

    def outcome(pcc: float | None) -> str:
        assert pcc is not None
        return f"PCC {pcc:.6f}: {'passed' if pcc >= _GATE else 'FAILED'}"

    cause, *_ = stages = found.stages[:3]
    blocks: list[Block] = [
        f"2. Why does a test fail? This one wants a PCC of {_GATE} on Tenstorrent's n150:",
        "    y = ttnn.matmul(x, w, core_grid=ttnn.CoreGrid(x=4, y=2))",
        f"{outcome(found.score.pcc)}. Each rounding stage on its own gives:",
        Table(("stage", "relative error", "meaning"), [(x.name, f"{x.alone:.4f}", x.meaning) for x in stages]),
        f"The cause is {cause.meaning}: ttnn chose math_fidelity={settings['math_fidelity']} for this call.\n"
        f"With {change}, {outcome(mended.pcc)}.\n"
        f"Evidence: {found.device.evidence}.\n{CREDIT}",
    ]
    return blocks, {"gate": _GATE, "pcc": found.score.pcc, "cause": cause.name, "remedy": change, "mended": mended.pcc}
