"""Write granite-4.0-350m as a GGUF file for llama-server, with 8-bit matrices.

    python tools/granite_gguf.py TARGET

It needs the extra `local` and the package gguf. `tools/model-servers.sh` runs it, because neither
Ollama nor conda-forge's llama.cpp can convert this model.
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from turnkeeper.models.local.weights import Tensors, downloaded_model

EIGHT_BIT = gguf.GGMLQuantizationType.Q8_0


def add_settings(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["shared_intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


def add_tokenizer(writer: gguf.GGUFWriter, config: dict[str, Any], source: Path) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for added in tokenizer["added_tokens"]:
        is_control = added["special"]
        kinds[added["id"]] = gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("dbrx")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template((source / "chat_template.jinja").read_text())


def add_weights(writer: gguf.GGUFWriter, config: dict[str, Any], tensors: Tensors) -> None:
    def add(name: str, weight: np.ndarray) -> None:
        if weight.ndim == 1:
            writer.add_tensor(f"{name}.weight", weight)
        else:
            quantized = gguf.quantize(weight, EIGHT_BIT)
            writer.add_tensor(f"{name}.weight", quantized, raw_dtype=EIGHT_BIT)

    add("token_embd", tensors["embed_tokens"])
    add("output_norm", tensors["norm"])
    for number in range(config["num_hidden_layers"]):
        layer, block = f"layers.{number}", f"blk.{number}"
        queries, keys = (tensors[f"{layer}.self_attn.{name}_proj"] for name in "qk")
        gate, up = np.split(tensors[f"{layer}.shared_mlp.input_linear"], 2)
        add(f"{block}.attn_norm", tensors[f"{layer}.input_layernorm"])
        add(f"{block}.attn_q", interleaved(queries, config["num_attention_heads"]))
        add(f"{block}.attn_k", interleaved(keys, config["num_key_value_heads"]))
        add(f"{block}.attn_v", tensors[f"{layer}.self_attn.v_proj"])
        add(f"{block}.attn_output", tensors[f"{layer}.self_attn.o_proj"])
        add(f"{block}.ffn_norm", tensors[f"{layer}.post_attention_layernorm"])
        add(f"{block}.ffn_gate", gate)
        add(f"{block}.ffn_up", up)
        add(f"{block}.ffn_down", tensors[f"{layer}.shared_mlp.output_linear"])


def interleaved(weight: np.ndarray, heads: int) -> np.ndarray:
    """llama.cpp rotates neighbouring rows of a head, where the original pairs its two halves."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def main(target: Path) -> None:
    source, partial = downloaded_model(), target.with_suffix(".partial")
    config = json.loads((source / "config.json").read_bytes())
    writer = gguf.GGUFWriter(partial, "granite")
    add_settings(writer, config)
    add_tokenizer(writer, config, source)
    add_weights(writer, config, Tensors(source / "model.safetensors"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.rename(target)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
