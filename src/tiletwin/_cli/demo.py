"""`tiletwin demo`."""

from tiletwin._cli import options
from tiletwin._cli.output import print_json, print_table, print_text, showing_progress

_RUNS = (
    ("matmul", "h100:dtype=bf16"),
    ("matmul", "a100:dtype=bf16"),
    ("matmul", "mi300x:dtype=bf16"),
    ("matmul", "v100:dtype=fp16,accumulate=fp16"),
    ("matmul", "h100:dtype=e4m3"),
    ("matmul", "h100:dtype=e4m3,promote_every=128"),
    ("matmul", "b200:dtype=e4m3"),
    ("matmul", "b200:dtype=mxfp4"),
    ("matmul", "wormhole:preset=ttnn"),
    ("matmul", "wormhole:dtype=bf16/bfp4_b,math_fidelity=LoFi"),
    ("matmul", "blackhole:math_fidelity=HiFi4,fp32_dest_acc_en=true"),
    ("rms_norm", "blackhole:preset=herrera"),
    ("rms_norm", "h100"),
    ("softmax", "blackhole:preset=herrera"),
    ("softmax", "wormhole:preset=ttnn"),
)


def demo(as_json: options.Json = False) -> None:
    """Run a slice of a real model's layer on several devices, and compare their errors."""
    from tiletwin._demo import CREDIT, operands
    from tiletwin._ops.catalogue import find_op, resolve
    from tiletwin._scoring.compare import compare
    from tiletwin._scoring.wording import correlation, figure

    results = []
    inputs = operands()
    with showing_progress("Compiling and running") as progress:
        for number, (name, text) in enumerate(_RUNS):
            progress(number / len(_RUNS))
            op = find_op(name)
            device = resolve(name, *inputs[name], device=text)
            score = compare(op.reference(*inputs[name]), op.function(*inputs[name], device=device))
            results.append((name, text, device, score))

    if as_json:
        runs = [
            {"op": name, "device": device, "evidence": vars(device.evidence), **score.as_dict()}
            for name, _, device, score in results
        ]
        print_json({"data": CREDIT, "runs": runs})
        return
    a, b = inputs["matmul"]
    print_text(f"{CREDIT}\nThe matmul is {a.shape} @ {b.shape}. Errors are against float64.\n")
    rows = [
        (
            name,
            text,
            correlation(score.pcc),
            *map(figure, (score.max_abs, score.mean_error, score.relative_l2)),
            "approximate" if device.evidence.approximate else device.evidence.basis,
        )
        for name, text, device, score in results
    ]
    print_table(("op", "device", "PCC", "max abs", "mean error", "relative L2", "evidence"), rows)
    print_text("\nNext, on your own data: tiletwin run matmul a.npy b.npy --device h100 -o y.npy")
