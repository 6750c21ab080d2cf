"""Text gives the array that its writer meant, or a message with the option that decides."""

from pathlib import Path

import numpy as np
import pytest

import tiletwin as tw

from support import assert_same_bits

NAN, INF = np.nan, np.inf
M = [[0.5, -1.25], [3.5, 4.75]]
ROWS = "0.5,-1.25\n3.5,4.75\n"
INDEXED = "0,0.5,-1.25\n1,3.5,4.75\n"


@pytest.fixture
def load(tmp_path):
    def load(text, options=""):
        (tmp_path / "x.csv").write_text(text, "utf-8")
        return tw.load(f"{tmp_path}/x.csv{options and ':'}{options}")

    return load


def assert_same_array(actual, expected):
    assert actual.shape == np.shape(expected)
    assert_same_bits(actual, np.array(expected, np.float64))


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("0.5\n-1.25\n", "", M[0]),
        ("0.5\n-1.25\n", "shape=2x1", [[0.5], [-1.25]]),
        ("bias\n0.5\n-1.25\n", "header=true", M[0]),
        (",0\n0,0.5\n1,-1.25\n", "", M[0]),
        ("10,20\n" + ROWS, "header=true", M),
        ("token,0,1\n" + INDEXED, "", M),
        ("token,0\n0,0.5\n1,-1.25\n", "", M[0]),
        ("name,a,b\nq,0.5,-1.25\nk,3.5,4.75\n", "", M),
        ("name,0,1\nq,0.5,-1.25\nk,3.5,4.75\n", "header=true", M),
        ("q,0.5,\nk,3.5,4.75\n", "empty=nan", [[0.5, NAN], M[1]]),
        (",Unnamed: 0,a,b\n0,0,0.5,-1.25\n1,1,3.5,4.75\n", "", M),
        (",,0,1\n7,0,0.5,-1.25\n7,1,3.5,4.75\n", "", M),
        ('"","V1","V2"\n"1",0.5,-1.25\n"2",3.5,4.75\n', "", M),
        ("NA,NA\n" + ROWS, "", [[NAN, NAN], *M]),
        ("-nan(ind) -1.#IND00\n1.#INF00 0x1.8p+1\n", "", [[NAN, NAN], [INF, 3]]),
        ("#N/A\n0.5\n", "", [NAN, 0.5]),
        ("0.5;NA\n3.5;null\n", "", [[0.5, NAN], [3.5, NAN]]),
        ("0.5, -1.25, \n3.5, 4.75, \n", "", M),
        ("Layer 3,\n,\n" + ROWS, "", M),
        (",a,b,\n,0.5,-1.25,\n,3.5,4.75,\n", "", M),
        ('"0,5"\n"-1,25"\n', "", M[0]),
        ("0,5 -1,25\n3,5 4,75\n", "", M),
        ("1.234,5;2\n", "", [[1234.5, 2]]),
        ("1,2\n3,4\n", "", [[1, 2], [3, 4]]),
        ("a,b\n15,25\n3,40\n", "", [[15, 25], [3, 40]]),
        ("0x3f00,0xBFA0\n0x4060,0x4098\n", "format=bf16", M),
        ("3f00 bfa0\n4060 c098\n", "format=bf16", [M[0], [3.5, -4.75]]),
        ("3f000000\nbfa00000\n0\n", "format=fp32", [0.5, -1.25, 0]),
        ("21,f7\n", "format=fp4,packed=low", [[0.5, 1, 6, -6]]),
    ],
)
def test_clear_text(load, text, options, expected):
    assert_same_array(load(text, options), expected)


@pytest.mark.parametrize(
    ("text", "options", "answers"),
    [
        ("0,1\n" + ROWS, "", {"header=true": M, "header=false": [[0, 1], *M]}),
        ("0,1,2\n7,8,9\n", "", {"header=true": [[7, 8, 9]], "header=false": [[0, 1, 2], [7, 8, 9]]}),
        ("0\n0.5\n-1.25\n", "", {"header=true": M[0], "header=false": [0, *M[0]]}),
        ("1st,2nd\n" + ROWS, "", {"header=true": M}),
        ("layer,a,b\n" + INDEXED, "", {"index=true": M, "index=false": [[0, *M[0]], [1, *M[1]]]}),
        ("layer,a,b\n40,0.5,-1.25\n7,3.5,4.75\n", "", {"index=true": M}),
        ("day,a,b\n2026-01-01,0.5,-1.25\n2026-01-02,3.5,4.75\n", "", {"index=true": M}),
        (INDEXED, "", {"index=true": M}),
        ("0,5\n-1,25\n", "", {"decimal=comma": M[0], "decimal=point": [[0, 5], [-1, 25]]}),
        ("bias\n1,5\n2,5\n3\n", "", {"decimal=comma": [1.5, 2.5, 3]}),
        ("1,5E-01\n-1,25E+00\n", "", {"decimal=comma": [np.float32(0.15), -1.25]}),
        ("0.5,-1.25\n,\n3.5,4.75\n", "", {"empty=nan": [M[0], [NAN, NAN], M[1]], "empty=skip": M}),
        (",\n" + ROWS, "", {"empty=nan": [[NAN, NAN], *M], "empty=skip": M}),
        ("a,b\n" + ROWS + ",\n", "", {"empty=nan": [*M, [NAN, NAN]], "empty=skip": M}),
        (",0,1\n0,0.5,-1.25\n1,,\n", "", {"empty=nan": [M[0], [NAN, NAN]]}),
        ('0.5\n""\n-1.25\n', "", {"empty=nan": [0.5, NAN, -1.25], "empty=skip": M[0]}),
        ("0.5,\n-1.25,\n", "", {"empty=nan": [[0.5, NAN], [-1.25, NAN]], "empty=skip": M[0]}),
        ("a\tb\n0.5\t\n-1.25\t\n", "", {"empty=nan": [[0.5, NAN], [-1.25, NAN]]}),
        (",0.5\n,-1.25\n", "", {"empty=nan": [[NAN, 0.5], [NAN, -1.25]], "empty=skip": M[0]}),
        ("4000 4040\n", "format=bf16,", {"hex=true": [[2, 3]], "hex=false": [[4000, 4032]]}),
        ("3f00,bfa0\n4060,4098\n", "format=bf16,", {"hex=true": M}),
        ("3e80\n4000\n", "format=bf16,", {"hex=true": [0.25, 2]}),
        ("0x3f00,0xbfa0\n", "", {"format=bf16": [M[0]]}),
    ],
)
def test_ambiguous_text(load, text, options, answers):
    with pytest.raises(tw.InputError) as refusal:
        load(text, options.rstrip(","))
    for answer, expected in answers.items():
        assert answer in str(refusal.value)
        assert_same_array(load(text, options + answer), expected)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("0.5f,1.5f\n" + ROWS, "", "'1.5f' is not a number"),
        ("#DIV/0!,1\n" + ROWS, "", "is not a number"),
        ("#DIV/0!\n0.5\n", "", "is not a number"),
        ("0x3f800000\n", "format=bf16", "8 digits, but bf16 has 4"),
        ("0x3f80\n", "format=fp32", "4 digits, but fp32 has 8"),
        ("3f80,bf80\n4000,4040\n", "", "hex"),
    ],
)
def test_bad_text(load, text, options, message):
    with pytest.raises(tw.InputError, match=message):
        load(text, options)


def test_a_bias_from_savetxt_is_added_along_the_last_axis(cli):
    x, bias = tw.testing.random((4, 4), seed=1), tw.testing.random(4, seed=2)
    np.save("x.npy", x)
    np.savetxt("bias.txt", bias)
    assert cli("run", "add", "x.npy", "bias.txt", "-d", "h100", "-o", "y.npy").status == 0
    assert_same_bits(np.load("y.npy"), x + bias)
    np.save("column.npy", bias[:, None])
    assert cli("compare", "column.npy", "bias.txt", "--gate", "mismatches==0").status == 0
    Path("row.csv").write_text(",".join(map(str, bias)))
    assert cli("compare", "row.csv", "bias.txt", "--gate", "mismatches==0").status == 0
