"""Opens a Hugging Face folder as a `Source`, whose large weights are read from their files whenever they are needed."""

from __future__ import annotations

from collections.abc import Container, Mapping
from pathlib import Path

from mslite_train.compiler.frontends.huggingface.decoder import ACTIVATIONS, Decoder
from mslite_train.compiler.frontends.huggingface.folder import HEAD, Folder, open_folder
from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.ir import INT, Graph, Role, Shape, Value, constant, require
from mslite_train.compiler.lora import ALL_LINEAR, TorchModules

TOKENS = "input_ids"
LOGITS_AT = "logits_at"  # An optional input, with the positions in each sample whose logits are wanted.
_AXIS_NAMES = {TOKENS: ("batch", "length"), LOGITS_AT: ("batch", "positions")}


def open_huggingface(path: Path, shaped_inputs: Container[str]) -> Source:
    """The model has the input `LOGITS_AT` only if that is among the inputs that the user gave shapes for."""
    folder = open_folder(path)
    config = folder.config
    require(
        config.activation in ACTIVATIONS,
        f"its config's hidden_act is {config.activation!r}. Supported are {', '.join(ACTIVATIONS)}",
    )
    folder.check_tied_copy()
    weights = {name: constant(name, tensor.lazy(), Role.PARAMETER) for name, tensor in folder.tensors.items()}
    input_names = [TOKENS, LOGITS_AT] if LOGITS_AT in shaped_inputs else [TOKENS]

    def build(shapes: Mapping[str, Shape]) -> Graph:
        inputs = {name: Value(shapes[name], INT, Role.INPUT, name) for name in input_names}
        tokens = inputs[TOKENS]
        logits = Decoder(config, weights, tokens.shape[1]).logits(tokens, inputs.get(LOGITS_AT))
        logits.name = "logits"
        return Graph(tuple(inputs.values()), {logits.name: logits})

    return Source(
        shapes=dict.fromkeys(input_names, (-1, -1)),
        build=build,
        dynamic_axes={name: _AXIS_NAMES[name] for name in input_names},
        modules=lambda: _modules_of(folder),
    )


def _modules_of(folder: Folder) -> TorchModules:
    state_keys = tuple(dict.fromkeys([*folder.tensors, HEAD]))
    paths = [key.removesuffix(".weight") for key in state_keys if key.endswith(".weight")]
    return TorchModules(
        paths={path: path for path in paths} | {"lm_head/Linear": "lm_head"},
        not_linear=frozenset(path for path in paths if not path.endswith(("_proj", "lm_head"))),
        state_keys=state_keys,
        model_class=f"transformers.{folder.config.architecture}",
        default_targets=(ALL_LINEAR,),
    )
