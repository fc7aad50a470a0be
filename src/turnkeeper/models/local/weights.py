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

REPOSITORY = "HuggingFaceTB/SmolLM2-360M-Instruct"
START, END = "<|im_start|>", "<|im_end|>"
_PRECISION = "float16"


def converted_model() -> Path:
    """The folder of the converted model, which exists either whole or not at all."""
    cache = Path(cached_assets_path("turnkeeper", REPOSITORY))
    folder, partial = cache / _PRECISION, cache / "partial"
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.is_dir():
            files = ["model.safetensors", "config.json", "tokenizer.json"]
            source = Path(snapshot_download(REPOSITORY, allow_patterns=files))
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
    tensors = _Tensors(source / "model.safetensors")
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
    decoder = spec.decoder
    decoder.scale_embeddings = False
    decoder.embeddings.weight = decoder.projection.weight = tensors["embed_tokens"]
    decoder.layer_norm.gamma = tensors["norm"]
    for number, layer in enumerate(decoder.layer):
        at = f"layers.{number}"
        attention, ffn = layer.self_attention, layer.ffn
        attention.layer_norm.gamma = tensors[f"{at}.input_layernorm"]
        attention.linear[0].weight = np.concatenate(
            [tensors[f"{at}.self_attn.{name}_proj"] for name in "qkv"]
        )
        attention.linear[1].weight = tensors[f"{at}.self_attn.o_proj"]
        ffn.layer_norm.gamma = tensors[f"{at}.post_attention_layernorm"]
        ffn.linear_0.weight = tensors[f"{at}.mlp.gate_proj"]
        ffn.linear_0_noact.weight = tensors[f"{at}.mlp.up_proj"]
        ffn.linear_1.weight = tensors[f"{at}.mlp.down_proj"]

    vocabulary = json.loads((source / "tokenizer.json").read_bytes())["model"]["vocab"]
    spec.register_vocabulary(sorted(vocabulary, key=vocabulary.get))
    spec.config.bos_token, spec.config.eos_token = START, END
    spec.config.unk_token = "<|endoftext|>"
    spec.config.layer_norm_epsilon = config["rms_norm_eps"]
    spec.validate()
    spec.optimize(_PRECISION)
    spec.save(str(target))
    shutil.copyfile(source / "tokenizer.json", target / "tokenizer.json")


class _Tensors:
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
        return bits.view("f4").reshape(entry["shape"]).astype(_PRECISION)
