"""GGUF files with seeded random weights. Both use RWKV's tokenizer with one token for each byte."""

import gguf
import numpy as np

VOCABULARY = 257


def _write(path, architecture, blocks, width, hidden, describe, shapes, matrix_type, seed=0):
    writer, rng = gguf.GGUFWriter(path, architecture), np.random.default_rng(seed)
    writer.add_context_length(1024)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_block_count(blocks)
    describe(writer)
    writer.add_tokenizer_model("rwkv")
    words = [f"\\x{byte:02x}" for byte in range(256)]
    words += [f"<{number}>" for number in range(shapes["output.weight"][0] - VOCABULARY)]
    writer.add_token_list(["<s>", *words])
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * len(words))
    for name, shape in shapes.items():
        values = rng.standard_normal(shape, np.float32)
        is_matrix = len(shape) > 1 and "lerp" not in name and "first" not in name
        is_gain = name.endswith("weight") and ("norm" in name or "_ln" in name)
        values = values / np.float32(shape[-1] ** 0.5) if is_matrix else is_gain + np.float32(0.2) * values
        kind = gguf.GGMLQuantizationType[matrix_type if is_matrix and "gate_inp" not in name else "F32"]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def llama(
    path,
    weights="F32",
    blocks=2,
    width=128,
    hidden=192,
    heads=4,
    shared_heads=2,
    vocabulary=VOCABULARY,
    experts=0,
    seed=0,
):
    def describe(writer):
        if experts:
            writer.add_expert_count(experts)
            writer.add_expert_used_count(2)
        writer.add_head_count(heads)
        writer.add_head_count_kv(shared_heads)
        writer.add_layer_norm_rms_eps(1e-5)

    narrow = width // heads * shared_heads
    block = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (width,)),
        **dict.fromkeys(("attn_q", "attn_output"), (width, width)),
        **dict.fromkeys(("attn_k", "attn_v"), (narrow, width)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (hidden, width)),
        "ffn_down": (width, hidden),
    }
    if experts:
        block |= {f"{name}_exps": (experts, *block.pop(name)) for name in ("ffn_gate", "ffn_up", "ffn_down")}
        block["ffn_gate_inp"] = experts, width
    shapes = {"token_embd": (vocabulary, width), "output": (vocabulary, width), "output_norm": (width,)}
    shapes |= {f"blk.{number}.{name}": shape for number in range(blocks) for name, shape in block.items()}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    return _write(path, "llama", blocks, width, hidden, describe, shapes, weights, seed)


def rwkv6(path, blocks=2, width=128, hidden=448):
    head, mix, decay = 64, 32, 64

    def describe(writer):
        writer.add_head_count(0)
        writer.add_layer_norm_eps(1e-5)
        writer.add_rescale_every_n_layers(6)
        writer.add_wkv_head_size(head)
        writer.add_time_mix_extra_dim(mix)
        writer.add_time_decay_extra_dim(decay)

    time_mix = {
        **{"w1": (5 * mix, width), "w2": (5, width, mix), "lerp_x": (1, 1, width), "lerp_fused": (5, 1, 1, width)},
        **{"first": (width // head, head), "decay": (width,), "decay_w1": (decay, width), "decay_w2": (width, decay)},
        **dict.fromkeys(("key", "value", "receptance", "gate", "output"), (width, width)),
    }
    channel_mix = dict.fromkeys(("lerp_k", "lerp_r"), (1, 1, width))
    channel_mix |= {"key": (hidden, width), "value": (width, hidden), "receptance": (width, width)}
    shapes = dict.fromkeys(("token_embd.weight", "output.weight"), (VOCABULARY, width))
    norms = ["token_embd_norm", "output_norm"]
    for number in range(blocks):
        norms += (f"blk.{number}.{name}" for name in ("attn_norm", "attn_norm_2", "time_mix_ln"))
        shapes |= {f"blk.{number}.time_mix_{name}.weight": shape for name, shape in time_mix.items()}
        shapes |= {f"blk.{number}.channel_mix_{name}.weight": shape for name, shape in channel_mix.items()}
    shapes |= {f"{name}.{part}": (width,) for name in norms for part in ("weight", "bias")}
    return _write(path, "rwkv6", blocks, width, hidden, describe, shapes, "F32")
