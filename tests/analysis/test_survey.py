import ml_dtypes
import numpy as np
import pytest

import tiletwin as tw

A, B = tw.testing.random((16, 300), seed=1), tw.testing.random((300, 32), seed=2)


def names(found):
    return [{device.name for device in group.devices} for group in found.groups]


def test_groups_are_those_of_separate_runs():
    found = tw.survey("matmul", A, B)
    results = [[tw.matmul(A, B, device=device) for device in group.devices] for group in found.groups]
    assert len({x.tobytes() for group in results for x in group}) == len(results)
    for group, (first, *others) in zip(found.groups, results, strict=True):
        assert all(np.array_equal(first, other) for other in others)
        assert group.against_first.mismatches == (first != results[0][0]).sum()
        assert group.against_reference.max_abs == pytest.approx(np.abs(first - A.astype(float) @ B).max())
    assert names(found)[0] == {"hopper", "blackwell", "blackwell-ultra", "rtx-blackwell"}
    assert {"ampere", "ada"} in names(found)
    assert {x.schedule for group in found.groups for x in group.devices if x.name == "tpu-v6e"} == {"wide", "dual"}
    assert set(found.lacking) == {"volta", "turing", "ipu21"}


def test_input_that_a_chip_refuses_is_reported():
    found = tw.survey("matmul", A[:, :8], B[:8], 1.0)
    assert set(found.refused) == {"tpu-v5e", "tpu-v6e", "trainium3"}
    assert "trainium3 was not run. This unit's rule is known only" in str(found)


def test_narrow_data_keeps_its_format():
    found = tw.survey("matmul", A.astype(ml_dtypes.float8_e4m3fnuz), B)
    assert (found.dtype, names(found)) == ("e4m3fnuz", [{"cdna3"}])


def test_approximate_agreement_says_so():
    assert "its card may agree with none" in str(tw.survey("softmax", A, devices=["rdna3", "trainium3"]))


def test_command(cli):
    np.save("a.npy", A)
    np.save("b.npy", B)
    call = ("survey", "matmul", "a.npy", "b.npy")
    groups = cli(*call, "--dtype", "bf16", "-d", "a100", "-d", "h100", "-d", "b200", "--json").json["groups"]
    assert [[text.partition(":")[0] for text in group["devices"]] for group in groups] == [["h100", "b200"], ["a100"]]
    assert "Did you mean bf16" in cli(*call, "--dtype", "bf61").err
    assert cli(*call, "--dtype", "bf16", "-d", "v100").status == 2
