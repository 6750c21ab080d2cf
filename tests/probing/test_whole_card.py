"""`verify --target torch`, on emulated cards with planted differences. It has never run on a real one."""

import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import tiletwin as tw
from tiletwin.torch._card import calls, cards, verify


@pytest.fixture
def few_checks(monkeypatch):
    every_call, every_instruction = list(calls.torch_calls()), verify.instructions
    kept = ("linear, bf16 48x128", "linear, bf16 48x320", "linear, tf32 64x", "silu", "sum", calls.MODEL)
    monkeypatch.setattr(verify, "torch_calls", lambda: [x for x in every_call if x.case.startswith(kept)])
    monkeypatch.setattr(verify, "instructions", lambda capability: list(every_instruction(capability))[2:3])


def failed(found):
    return {case.case for case in found.cases if case.mismatches}


@pytest.mark.slow
def test_a_card_that_is_its_model_passes_every_check_and_leaves_a_small_capture(cli):
    found = cli("verify", "--target", "torch:l40s", "-o", "card.npz", "--json")
    assert (found.status, found.json["mismatches"]) == (0, 0)
    assert len(found.json["cases"]) > 70
    assert [case for case in found.json["cases"] if not case["compared"] or case["remark"]] == []
    assert Path("card.npz").stat().st_size < 2**21


def test_a_librarys_schedule_is_recorded_and_carries_the_model(few_checks, monkeypatch, cli):
    only_products = {"*attention*": {"split_k": None, "split_merge": None}}  # cuBLAS has no part in flash attention
    monkeypatch.setattr(cards, "emulate", partial(cards.emulate, overrides=only_products))
    found = tw.verify("torch:a100:split_k=2,split_merge=running", output="card.npz")
    assert found.passed
    assert {case.case: case.compared for case in found.cases}[calls.MODEL] == 48 * 256
    kept = tomllib.loads(Path("card.schedules.toml").read_text())["schedule"]
    assert {(x["split_k"], x["split_merge"]) for x in kept if x["dtype"] == "bf16"} == {(2, "running")}
    assert "split_merge=running" in str(found)


def test_planted_differences_are_each_found_and_replayed(few_checks, monkeypatch, cli):
    honest = cards.EmulatedCard.result

    def planted(card, call, inputs):
        if call.case == "sum":
            raise RuntimeError("CUDA error: no kernel image")
        result = honest(card, call, inputs)
        if call.case == "silu":
            result[7] = np.nextafter(result[7], np.float32(9))
        return result

    monkeypatch.setattr(cards.EmulatedCard, "result", planted)
    found = tw.verify("torch:a100:input_rounding=truncate", output="card.npz")
    assert failed(found) == {"linear, tf32 64x512x64", "silu"}
    remarks = {case.case: case.remark for case in found.cases}
    assert remarks["silu"].startswith("first at 7:")
    assert remarks["sum"] == "not checked: CUDA error: no kernel image"
    assert "1 of the cases could not be checked" in str(found)
    monkeypatch.setattr(verify, "open_card", None)
    replayed = cli("verify", "--target", "card.npz", "--json")
    assert (replayed.status, replayed.json["cases"]) == (1, found.as_dict()["cases"])
    other_chip = failed(tw.verify("card.npz", "rtx5090"))
    assert {"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", "rand and randn"} <= other_chip


def test_pytorchs_cpu_is_no_a100(few_checks):
    assert {"rand and randn", "silu", "sum"} <= failed(tw.verify("torch:cpu", "a100:preset=pytorch"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a card")
def test_without_a_card_it_says_so():
    with pytest.raises(tw.DeviceError, match="sees no CUDA or ROCm card"):
        tw.verify("torch")
