"""Products' names, as people type them and as drivers print them."""

import pytest

import tiletwin as tw
from tiletwin._devices.lookup import architectures


@pytest.mark.parametrize(
    ("text", "name", "architecture"),
    [
        ("RTX3080", "rtx3080", "ampere"),
        ("rtx3090ti", "rtx3090ti", "ampere"),
        ("a6000", "rtx-a6000", "ampere"),
        ("RTX A1000", "rtx-a1000", "ampere"),
        ("NVIDIA A100-SXM4-80GB", "a100", "ampere"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb", "ampere"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie", "ampere"),
        ("NVIDIA A100-PCIE-40GB", "a100-pcie-40gb", "ampere"),
        ("NVIDIA H100 80GB HBM3", "h100", "hopper"),
        ("NVIDIA H100 PCIe", "h100-pcie", "hopper"),
        ("Tesla V100-SXM2-16GB", "v100", "volta"),
        ("Tesla T4", "t4", "turing"),
        ("Quadro RTX 6000", "quadro-rtx6000", "turing"),
        ("NVIDIA GeForce RTX 2070 with Max-Q Design", "rtx2070", "turing"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx6000-ada", "ada"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "rtx4090-laptop", "ada"),
        ("4060", "rtx4060", "ada"),
        ("rtx5070", "rtx5070", "rtx-blackwell"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000-server", "rtx-blackwell"),
        ("sm_90a", "sm90a", "hopper"),
        ("AMD Instinct MI300X", "mi300x", "cdna3"),
        ("gfx90a:sramecc+:xnack-", "gfx90a", "cdna2"),
        ("AMD Radeon RX 7900 XTX", "rx7900xtx", "rdna3"),
        ("AMD Radeon(TM) 8060S Graphics", "radeon-8060s", "rdna3.5"),
        ("gfx1201", "gfx1201", "rdna4"),
        ("TPU v5 lite", "tpu-v5e", "tpu-v5e"),
        ("AWS Graviton4", "graviton4", "arm"),
        ("p300", "p300", "blackhole"),
        ("Tenstorrent n150d", "n150", "wormhole"),
    ],
)
def test_names(text, name, architecture):
    device = tw.device(text)
    assert (str(device), device.architecture) == (name, architecture)
    assert tw.device(f"{text}:dtype={'fp16' if architecture in ('volta', 'turing') else 'bf16'}").name == name


def test_no_spelling_selects_another_product():
    for bare in architectures():
        for text, name in (*((name, name) for name in (bare.name, *bare._chip.products)), *bare._chip.aliases):
            device = tw.device(text)
            assert (device.name, device.architecture) == (name, bare.name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Tesla P100-PCIE-16GB", "no matrix unit"),
        ("p100", "p100a"),
        ("NVIDIA GeForce GTX 1660 Ti", "no matrix unit"),
        ("NVIDIA T400", "no matrix unit"),
        ("RTX 6000", "Several chips"),
        ("AMD A10", "Unknown device"),
        ("Intel N150", "Unknown device"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "Unknown device"),
    ],
)
def test_names_that_are_refused(text, message):
    with pytest.raises(tw.DeviceError, match=message):
        tw.device(text)


def test_a_device_file_takes_the_figures_of_the_product_that_it_extends(tmp_path):
    (path := tmp_path / "mine.toml").write_text('extends = "NVIDIA GeForce RTX 3090"')
    device = tw.device(path)
    product = device._chip.product(device.name)
    assert (product.sms, product.capability, product.stands_for) == (82, (8, 6), "rtx3090")
