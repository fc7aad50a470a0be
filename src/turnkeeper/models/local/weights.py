"""The local model's one-time download, and its conversion to CTranslate2's format."""

import fcntl
import json
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from ctranslate2.specs import Activation, TransformerDecoderModelSpec  # type: ignore[import-untyped]
from huggingface_hub import cached_assets_path, snapshot_download

from turnkeeper.models.local.granite import END, REPOSITORY

_PRECISION = "float16"


def downloaded_model() -> Path:
    """The folder of the model as its makers publish it."""
    files = ["model.safetensors", "config.json", "tokenizer.json", "chat_template.jinja"]
    return Path(snapshot_download(REPOSITORY, allow_patterns=files))


def converted_model() -> Path:
    """The folder of the converted model, which exists either whole or not at all."""
    cache = Path(cached_assets_path("turnkeeper", REPOSITORY))
    folder, partial = cache / _PRECISION, cache / "partial"
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.is_dir():
            source = downloaded_model()
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            _convert(source, partial)
            for path in partial.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            partial.rename(folder)
    return folder


def _convert(source: Path, target: Path) -> None:
    config = json.loads((source / "config.json").read_bytes())
    tensors = Tensors(source / "model.safetensors")
    spec = TransformerDecoderModelSpec.from_config(
        config["num_hidden_layers"],
        config["num_attention_heads"],
        num_heads_kv=config["num_key_value_heads"],
        activation=Activation.SWISH,
        pre_norm=True,
        ffn_glu=True,
        rms_norm=True,
        rotary_dim=0,
        rotary_interleave=False,
        rotary_base=config["rope_theta"],
    )

    def weight(name: str, scale: float = 1) -> Any:
        return (tensors[name] * scale).astype(_PRECISION)

    # Granite scales its queries, residuals and logits. The engine does not, so the weights do.
    head_size = config["hidden_size"] // config["num_attention_heads"]
    query_scale = config["attention_multiplier"] * head_size**0.5
    residual_scale = config["residual_multiplier"]
    decoder = spec.decoder
    decoder.scale_embeddings = np.float32(config["embedding_multiplier"])
    decoder.embeddings.weight = decoder.projection.weight = weight("embed_tokens")
    decoder.layer_norm.gamma = weight("norm", 1 / config["logits_scaling"])
    for number, layer in enumerate(decoder.layer):
        at = f"layers.{number}"
        attention, ffn = layer.self_attention, layer.ffn
        attention.layer_norm.gamma = weight(f"{at}.input_layernorm")
        attention.linear[0].weight = np.concatenate(
            [
                weight(f"{at}.self_attn.q_proj", query_scale),
                weight(f"{at}.self_attn.k_proj"),
                weight(f"{at}.self_attn.v_proj"),
            ]
        )
        attention.linear[1].weight = weight(f"{at}.self_attn.o_proj", residual_scale)
        ffn.layer_norm.gamma = weight(f"{at}.post_attention_layernorm")
        gate, up = np.split(weight(f"{at}.shared_mlp.input_linear"), 2)
        ffn.linear_0.weight, ffn.linear_0_noact.weight = gate, up
        ffn.linear_1.weight = weight(f"{at}.shared_mlp.output_linear", residual_scale)

    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    for token in tokenizer["added_tokens"]:
        token["special"] = True  # Otherwise a user's text could spell `<tool_response>`.
    (target / "tokenizer.json").write_text(json.dumps(tokenizer))
    vocabulary = tokenizer["model"]["vocab"]
    spec.register_vocabulary(sorted(vocabulary, key=vocabulary.get))
    spec.config.bos_token = spec.config.eos_token = END
    spec.config.unk_token = "<|unk|>"
    spec.config.layer_norm_epsilon = config["rms_norm_eps"]
    spec.validate()
    spec.optimize(_PRECISION)
    spec.save(str(target))


class Tensors:
    """A safetensors file of bfloat16, which NumPy lacks: it is the upper half of a float32."""

    def __init__(self, path: Path) -> None:
        raw = np.memmap(path, mode="r")
        start = 8 + int.from_bytes(raw[:8].tobytes(), "little")
        self._header = json.loads(raw[8:start].tobytes())
        self._data = raw[start:]

    def __getitem__(self, name: str) -> Any:
        entry = self._header[f"model.{name}.weight"]
        begin, end = entry["data_offsets"]
        bits = np.asarray(self._data[begin:end]).view("<u2").astype("u4") << 16
        return bits.view("f4").reshape(entry["shape"])
