"""`tiletwin.verify`, and the ways in which a target can fail."""

from pathlib import Path

import numpy as np
import pytest

import tiletwin as tw
from tiletwin._probing.targets import runner


def test_the_function_gives_what_the_command_prints(cli):
    found = tw.verify("a100", "h100")
    assert (found.passed, 0 < found.mismatches < found.compared) == (False, True)
    assert cli("verify", "-t", "a100", "-d", "h100").out == f"{found!r}\n"
    assert cli("verify", "-t", "a100", "-d", "h100", "--json").json.items() >= found.as_dict().items()
    assert "<th" in found._repr_html_()


def test_a_function_is_a_target_and_its_capture_is_another(tmp_path):
    found = tw.verify(lambda a, b, c: tw.matmul(a, b, c, "h100:dtype=fp16"), "h100", output=tmp_path / "card.npz")
    assert found.passed
    assert tw.verify(tmp_path / "card.npz", tw.device("a100")).cases == tw.verify("h100", "a100", show=3).cases


def test_a_capture_without_cases_does_not_pass(cli):
    tw.verify("h100", output="card.npz")
    with np.load("card.npz") as saved:
        np.savez("empty.npz", **{**saved, "cases": [""] * len(saved["cases"])})
    assert cli("verify", "-t", "empty.npz").status == cli("verify", "-t", "empty.npz", "-o", "x.npz").status == 2


@pytest.mark.parametrize("script", ["def f(a, b, c): raise ValueError", "def f(a, b, c): exit(1)", "exit(0)"])
def test_a_script_that_fails_is_neither_a_pass_nor_a_mismatch(cli, script):
    Path("card.py").write_text(script)
    assert cli("verify", "-t", "card.py:f", "-d", "h100").status == 2


@pytest.mark.parametrize("longest_k", [0, 8])
def test_a_product_that_pytorch_refuses(cli, monkeypatch, longest_k):
    def multiply(a, b, c, **_):
        if len(b) > longest_k:
            raise ValueError("Multiplication of two Float8_e5m2 matrices is not supported")
        return a @ b

    monkeypatch.setattr(runner, "multiply", multiply)
    outcome = cli("verify", "-t", "torch:cpu", "-d", "h100:dtype=e5m2")
    assert (outcome.status, "not supported" in outcome.err) == (2, True)
