"""Finds the tensors of a Hugging Face folder, and checks them against its config. It reads only the files' headers."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from mslite_train.arguments import format_items
from mslite_train.compiler.frontends.huggingface.config import DecoderConfig, read_config, read_json
from mslite_train.compiler.ir import Shape, require
from mslite_train.errors import ModelError
from mslite_train.formats.tensor_files import StoredTensor, stored_tensors
from mslite_train.system import lazy
from mslite_train.system.files import PathLike

WEIGHTS_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_STALE_BUFFER = ".rotary_emb.inv_freq"  # Older versions of transformers stored it, and it follows from the config.


class _Index(msgspec.Struct):
    weight_map: dict[str, str]  # By tensor, the name of the file that has it.


@dataclass(frozen=True)
class Folder:
    path: Path
    config: DecoderConfig
    tensors: Mapping[str, StoredTensor]  # By transformers' names, in the model's order. A tied head has none.
    files: tuple[Path, ...]  # Those with the tensors.
    tied_copy: StoredTensor | None  # Some folders store a tied head all the same.

    def check_tied_copy(self) -> None:
        """Refuse a tied head that differs from the embedding. Versions of transformers disagree on which counts."""
        require(
            not self.tied_copy or lazy.array_equal(self.tied_copy.lazy(), self.tensors[EMBEDDING].lazy()),
            f"its config has tie_word_embeddings, but {HEAD!r} differs from {EMBEDDING!r}. Set that key to false",
        )


def open_folder(path: PathLike) -> Folder:
    """Errors are ModelError clauses."""
    path = Path(os.path.abspath(os.fsdecode(path)))
    config = read_config(path)
    files = _weight_files(path)
    stored = _tensors_in(files)
    tied_copy = stored.pop(HEAD, None) if config.is_tied else None
    if tied_copy and EMBEDDING not in stored:  # safetensors keeps either name of a shared tensor.
        stored[EMBEDDING] = tied_copy
        tied_copy = None
    shapes = tensor_shapes(config)
    if missing := [name for name in shapes if name not in stored]:
        raise ModelError(f"it lacks the tensors {format_items(missing, 3)}, which its config calls for")
    if unknown := [name for name in stored if name not in shapes and not name.endswith(_STALE_BUFFER)]:
        raise ModelError(f"it has the tensors {format_items(unknown, 3)}, for which its config has no place")
    for name, shape in shapes.items():
        tensor = stored[name]
        require(tensor.is_float, f"its tensor {name!r} is {tensor.stored_type}. Start from a model with float weights")
        require(tensor.shape == shape, f"its tensor {name!r} has the shape {tensor.shape}, and its config says {shape}")
    require(not tied_copy or tied_copy.is_float, f"its tensor {HEAD!r} is not floating point")
    return Folder(path, config, {name: stored[name] for name in shapes}, files, tied_copy)


def tensor_shapes(config: DecoderConfig) -> dict[str, Shape]:
    """Return the shape of each of a decoder's tensors. A projection's weight is (outputs, inputs)."""
    hidden, inner = config.hidden_size, config.intermediate_size
    query_size = config.head_count * config.head_size
    key_size = config.kv_head_count * config.head_size
    modules: dict[str, Shape] = {
        "self_attn.q_proj": (query_size, hidden),
        "self_attn.k_proj": (key_size, hidden),
        "self_attn.v_proj": (key_size, hidden),
        "self_attn.o_proj": (hidden, query_size),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    if config.has_head_norms:
        modules |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (config.head_size,))
    if config.is_gemma:
        modules |= dict.fromkeys(["pre_feedforward_layernorm", "post_feedforward_layernorm"], (hidden,))
    shapes: dict[str, Shape] = {EMBEDDING: (config.vocab_size, hidden)}
    for layer in range(config.layer_count):
        for module, shape in modules.items():
            shapes[f"model.layers.{layer}.{module}.weight"] = shape
            if module.rpartition(".")[2] in config.biased:
                shapes[f"model.layers.{layer}.{module}.bias"] = shape[:1]
    shapes["model.norm.weight"] = (hidden,)
    if not config.is_tied:
        shapes[HEAD] = shapes[EMBEDDING]
    return shapes


def shard_names(index: Path) -> list[str]:
    """Return the names of the files that an index lists, all of which lie beside it."""
    names = sorted(set(read_json(index, _Index).weight_map.values()))
    for name in names:
        require("/" not in name and "\0" not in name, f"its {INDEX_NAME} names {name!r}, which is outside the folder")
        require(name.endswith(".safetensors"), f"its {INDEX_NAME} names {name!r}, which is no .safetensors file")
    return names


def _weight_files(folder: Path) -> tuple[Path, ...]:
    """A single file wins over an index, as in transformers. A file may be a link, as all in the hub's cache are."""
    if (folder / WEIGHTS_NAME).is_file():
        return (folder / WEIGHTS_NAME,)
    if (folder / INDEX_NAME).is_file():
        files = tuple(folder / name for name in shard_names(folder / INDEX_NAME))
        for file in files:
            require(os.path.isfile(file), f"it lacks {file.name}, which its {INDEX_NAME} names")
        return files
    if pickles := sorted(file.name for file in folder.iterdir() if file.suffix in _PICKLE_SUFFIXES):
        raise ModelError(f"it has no {WEIGHTS_NAME}, and {pickles[0]} is pickled, and so is never opened")
    raise ModelError(f"it has neither {WEIGHTS_NAME} nor {INDEX_NAME}")


def _tensors_in(files: tuple[Path, ...]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        try:
            in_file = stored_tensors(file)
        except ValueError as error:
            raise ModelError(f"its {file.name} is no safetensors file that can be read: {error}") from None
        if repeated := in_file.keys() & tensors.keys():
            raise ModelError(f"its tensor {min(repeated)!r} is in {file.name} and in another file")
        tensors |= in_file
    return tensors
