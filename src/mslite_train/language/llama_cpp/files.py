"""Writes a merged model or an adapter as a GGUF file. The `gguf` package makes its header and quantizes its blocks."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType

from mslite_train.arguments import format_items
from mslite_train.compiler.frontends.huggingface.config import DecoderConfig
from mslite_train.compiler.frontends.huggingface.folder import HEAD, Folder
from mslite_train.errors import UnsupportedError
from mslite_train.formats.pieces import array_bytes
from mslite_train.language.llama_cpp import architecture
from mslite_train.language.llama_cpp.vocabulary import Vocabulary, read_vocabulary
from mslite_train.language.merging import Changes, merged_tensors
from mslite_train.language.tokenizer import Tokenizer
from mslite_train.language.tokenizer_config import read_tokenizer_config
from mslite_train.system import lazy
from mslite_train.system.files import Bytes, PathLike, folder_on_disk, write_atomically
from mslite_train.system.lazy import Array

_MAX_HALF = float(np.finfo(np.float16).max)


def check_model(folder: Folder) -> None:
    """Raise what `write_model` would for this architecture and tokenizer."""
    _model_writer(folder)


def write_model(path: PathLike, folder: Folder, changes: Changes) -> None:
    writer = _model_writer(folder)
    tensors = architecture.model_tensors(folder.config, merged_tensors(folder, changes))
    types = {name: _type_in_model(array) for name, array in tensors.items()}
    write_atomically(path, _chunks(writer, tensors, types))


def _type_in_model(array: Array) -> TensorType:
    if array.ndim == 1:
        return TensorType.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[TensorType.Q8_0]
    return TensorType.F16 if array.shape[1] % block_size else TensorType.Q8_0


def _model_writer(folder: Folder) -> gguf.GGUFWriter:
    """Return a writer that has all of a model's keys."""
    architecture.check_architecture(folder.config)
    writer = gguf.GGUFWriter(None, architecture.architecture_name(folder.config))
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    architecture.add_architecture_keys(writer, folder.config)
    tokenizer = Tokenizer(folder.path)
    stop_ids = tokenizer.stop_ids()  # This also refuses a damaged tokenizer.
    vocabulary = read_vocabulary(folder.path, folder.config.vocab_size)
    if vocabulary.first_id is not None and not tokenizer.prompts_have_bos():
        # llama.cpp would put it before a chat too, and training has seen only what the template writes.
        vocabulary = replace(vocabulary, first_id=None)
    _add_vocabulary(writer, vocabulary)
    _add_chat_keys(writer, folder, vocabulary, stop_ids)
    return writer


def _add_vocabulary(writer: gguf.GGUFWriter, vocabulary: Vocabulary) -> None:
    writer.add_tokenizer_model("gpt2" if vocabulary.scores is None else "llama")
    writer.add_tokenizer_pre(vocabulary.pre_tokenizer)
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types(vocabulary.types)
    writer.add_token_merges(vocabulary.merges)
    writer.add_token_scores(vocabulary.scores or [])
    writer.add_add_space_prefix(vocabulary.adds_space)
    writer.add_add_bos_token(vocabulary.first_id is not None)
    writer.add_add_eos_token(False)


def _add_chat_keys(writer: gguf.GGUFWriter, folder: Folder, vocabulary: Vocabulary, stop_ids: list[int]) -> None:
    """Add the template, and the tokens that it names or that end an answer."""
    config = read_tokenizer_config(folder.path)
    writer.add_chat_template(config.chat_template or "")
    tokens = vocabulary.tokens
    named = {key: tokens.index(text) for key, text in config.special_tokens.items() if text in tokens}
    stop_ids = [index for index in stop_ids if index < len(tokens)]
    if not stop_ids:
        raise UnsupportedError(f"{folder.path} names no eos_token, so llama.cpp would not know where an answer ends.")
    # llama.cpp would take an ordinary token for one that the file does not name.
    eos_id = named.get("eos_token", stop_ids[0])
    writer.add_eos_token_id(eos_id)
    writer.add_bos_token_id(named.get("bos_token", eos_id) if vocabulary.first_id is None else vocabulary.first_id)
    # It stops at the next two as well, and at the usual ends of other models, which it knows by their text.
    writer.add_eot_token_id(stop_ids[0])
    if other_stop_ids := [index for index in stop_ids[1:] if index != eos_id]:
        writer.add_eom_token_id(other_stop_ids[0])
    if "unk_token" in named:
        writer.add_unk_token_id(named["unk_token"])
    if "pad_token" in named:
        writer.add_pad_token_id(named["pad_token"])


def write_adapter(path: PathLike, config: DecoderConfig, changes: Changes) -> None:
    architecture.check_architecture(config)
    if changes.replaced:
        raise UnsupportedError(
            f"A GGUF adapter holds only LoRA matrices, and {format_items(changes.replaced, 3)} of the base has changed "
            "too. Export the merged model instead."
        )
    if config.is_tied and HEAD in changes.matrices:
        raise UnsupportedError(
            "llama.cpp cannot put an adapter on lm_head, which is tied to the embedding. Export the merged model."
        )
    writer = gguf.GGUFWriter(None, architecture.architecture_name(config))
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, changes.alpha)  # llama.cpp divides it by the matrices' rank.
    tensors = {}
    for name, gguf_name in architecture.tensor_names(config, changes.matrices).items():
        a, b = changes.matrices[name]
        tensors[f"{gguf_name}.lora_a"] = a
        tensors[f"{gguf_name}.lora_b"] = architecture.ordered_rows(config, name, b)
    write_atomically(path, _chunks(writer, tensors, dict.fromkeys(tensors, TensorType.F32)))


def _chunks(writer: gguf.GGUFWriter, tensors: Mapping[str, Array], types: Mapping[str, TensorType]) -> Iterator[Bytes]:
    """Yield the file. The writer could take only whole tensors, so their blocks follow its header from here."""
    sizes = {}
    for name, array in tensors.items():
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[types[name]]
        sizes[name] = array.size // block_size * block_bytes
        writer.add_tensor_info(name, array.shape, array.dtype, sizes[name], types[name])
    header = _header_of(writer)
    yield header
    yield bytes(-len(header) % writer.data_alignment)
    for name, array in tensors.items():
        for block in lazy.blocks(array):
            if types[name] != TensorType.F32 and not np.abs(block).max() <= _MAX_HALF:
                raise UnsupportedError(f"{name} has NaN, or a number too large for GGUF, so nothing was written.")
            yield array_bytes(gguf.quantize(block, types[name]))
        yield bytes(-sizes[name] % writer.data_alignment)


def _header_of(writer: gguf.GGUFWriter) -> bytes:
    with tempfile.TemporaryDirectory(dir=folder_on_disk()) as work_folder:
        path = Path(work_folder, "header")
        try:
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        return path.read_bytes()
