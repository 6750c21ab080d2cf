"""What the programs of Fasi, Higham, Mikaitis and Pranesh expect of V100, T4 and A100, by chip and format.

The figures are those of north-numerical-computing/tensor-cores-numerical-behavior, commit 9dae3fc. A probe is left out
where a program lacks it, or accepts more than one result.
"""

_U, _FP64_U = 2.0**-24, 2.0**-53

_VOLTA: dict[str, list[float]] = {
    **{"A1": [2.0**-22], "A2": [2.0**-22], "A3": [2.0**-149]},
    **{"B1": [4 * (1 - 2.0**-11) ** 2], "B2": [1 - 2.0**-11], "B3": [1.0], "B4": [1.0] * 4},
    **{"C1": [2.0], "C2": [-2.0], "C3": [_U]},
    **{"D1": [2 * _U], "D2": [1 + 2 * _U], "D3": [2 * _U], "D4": [4 + 8 * _U] * 4 + [8.0, 5.0, -5.0]},
}
_TURING = _VOLTA | {"D1": [_U], "D3": [0.0]}
_TF32 = {name: results for name, results in _TURING.items() if name not in ("A1", "B2", "C3")}
_TF32 |= {"A2": [2.0**-126], "A5": [2.0**-127] * 2}
_FP64: dict[str, list[float]] = {
    **{"A2": [2.0**-1022], "A5": [2.0**-1023] * 2, "B3": [1.0]},
    **{"C1": [2 + 4 * _FP64_U, 2.0], "C2": [-2 - 4 * _FP64_U, -2.0], "C3": [2.0, 2 + 8 * _FP64_U]},
    **{"D1": [_FP64_U], "D2": [1.0], "D3": [0.0]},
}

PUBLISHED = {
    ("volta", "fp16"): _VOLTA,
    ("turing", "fp16"): _TURING,
    ("ampere", "fp16"): _TURING,
    ("ampere", "bf16"): _TF32 | {"B1": [4 * (1 - 2.0**-8) ** 2]},
    ("ampere", "tf32"): _TF32,
    ("ampere", "fp64"): _FP64,
}
