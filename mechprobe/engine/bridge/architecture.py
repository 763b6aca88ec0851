"""Properties of a TransformerLens model, and of the transformers model within it, that differ by architecture."""

import math
from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from mechprobe.engine.bridge.protocol import HookedModel, find_transformers_model

_LENS_VERSION = int(version("transformer-lens").split(".")[0])


def get_processing(hooked: HookedModel) -> str:
    """Return `raw`, or `processed` if TransformerLens has folded or centred the weights."""
    is_folded = str(hooked.cfg.normalization_type).endswith("Pre")
    return "processed" if is_folded or hooked.__dict__.get("_weights_processed") else "raw"


def list_modules(hooked: HookedModel) -> list[nn.Module]:
    """Return each module once. A bridge reaches most by several names, and does not list its transformers model."""
    modules: dict[int, nn.Module] = {}
    stack: list[Any] = [hooked, find_transformers_model(hooked)]
    while stack:
        module = stack.pop()
        if module is not None and id(module) not in modules:
            modules[id(module)] = module
            stack.extend(module._modules.values())
    return list(modules.values())


def get_text_config(hooked: HookedModel) -> Any:
    """Return the transformers config of the language model, or None for a HookedTransformer."""
    config: Any = getattr(find_transformers_model(hooked), "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else None


def list_attention_windows(hooked: HookedModel) -> list[int | None]:
    config = get_text_config(hooked)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * hooked.cfg.n_layers
    return [getattr(config, "sliding_window", None) if kind == "sliding_attention" else None for kind in kinds]


def find_unpackable_reason(hooked: HookedModel) -> str | None:
    """Return what in the model's config rules out a packed pass, if anything."""
    config = get_text_config(hooked)
    if config is None or _LENS_VERSION < 4:
        return "packing needs a TransformerBridge from TransformerLens 4"
    if other := list_other_layer_types(config):
        return f"the model has {min(other)} layers"
    if get_padding_limit(hooked) < math.inf:
        return "the model scales queries by their index in the sequence"
    if get_rotary_limit(hooked) < math.inf:
        return "the model's rotary scaling depends on the length of the sequence"
    return None


def list_other_layer_types(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}


def get_rotary_limit(hooked: HookedModel) -> float:
    """From this length on, every token's rotation depends on the length of its sequence, so none can be cached."""
    config = get_text_config(hooked)
    if config is None:
        return getattr(hooked.cfg, "n_ctx", 0) if getattr(hooked.cfg, "use_dynamic_ntk_rope", False) else math.inf
    rotary = getattr(config, "rope_parameters", None) or {}
    if "longrope" in str(rotary):
        return rotary.get("original_max_position_embeddings", 0)
    return config.max_position_embeddings if "dynamic" in str(rotary) else math.inf


def get_padding_limit(hooked: HookedModel) -> float:
    """Return the sequence length above which left padding changes the output.

    Llama 4 scales queries by their index in the cache, which counts padding, and not by their position.
    """
    config = get_text_config(hooked)
    return config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else math.inf


def get_context_length(config: Any, unscaled_length: int | None = None) -> int | None:
    """Return the longest sequence that a transformers text config allows, with its rotary scaling."""
    length = unscaled_length or getattr(config, "max_position_embeddings", None)
    rotary = getattr(config, "rope_parameters", None) or {}
    rotary = rotary.get("full_attention") or rotary  # where it is given by layer type
    if length is None or not rotary.get("factor"):
        return length
    is_relative_to_original = rotary.get("rope_type") not in ("linear", "dynamic")
    original_length = rotary.get("original_max_position_embeddings", length) if is_relative_to_original else length
    return max(length, int(original_length * rotary["factor"]))


def get_output_scale(hooked: HookedModel, layer: int) -> float:
    """Return the factor by which a block multiplies the whole residual stream, as Gemma 4's do."""
    return float(getattr(hooked.blocks[layer], "layer_scalar", 1.0))


def get_active_stream(hooked: HookedModel) -> int | None:
    """Gemma 3n passes a stack of residual streams between blocks. Return the index of the one that they read."""
    return getattr(get_text_config(hooked), "altup_active_idx", None)


def has_per_layer_input(hooked: HookedModel) -> bool:
    """Return whether each block adds a gated embedding of its own after its MLP."""
    return bool(getattr(get_text_config(hooked), "hidden_size_per_layer_input", 0))


def is_offloaded(modules: Iterable[nn.Module]) -> bool:
    return any(getattr(vars(module)["_hf_hook"], "offload", False) for module in modules if "_hf_hook" in vars(module))


def list_block_matrices(hooked: HookedModel) -> list[Tensor]:
    """Return the first block's matrices as stored, one for each shape, the largest first."""
    weights = (weight.detach() for weight in hooked.blocks[0].parameters() if weight.ndim in (2, 3))
    matrices = (weight[0] if weight.ndim == 3 else weight for weight in weights if not weight.is_meta)
    return sorted({matrix.shape: matrix for matrix in matrices}.values(), key=Tensor.numel, reverse=True)


def get_output_projection(hooked: HookedModel, layer: int, module: Any) -> tuple[Tensor, Tensor | None]:
    """Return the [head * d_head, d_model] matrix that follows the heads, and its bias.

    `module` is that projection in a bridge, and None in a HookedTransformer.
    """
    if isinstance(module, nn.Linear | Conv1D):
        return module.weight.T if isinstance(module, nn.Linear) else module.weight, module.bias
    attention = hooked.blocks[layer].attn
    return attention.W_O.flatten(0, 1), attention.b_O


def list_attention_output_norms(hooked: HookedModel, layer: int) -> list[Callable[[Tensor], Tensor]]:
    """Return the functions that may follow the output projection: the identity, and the block's norms."""
    block = hooked.blocks[layer]
    return [lambda x: x, *(norm for name in ("ln1_post", "ln1") if (norm := getattr(block, name, None)) is not None)]


class ScaledSublayer(NamedTuple):
    module: nn.Module
    scale: float


def find_scaled_sublayer(block: Any, point: Any) -> ScaledSublayer | None:
    """Return the transformers module whose output times a constant is at the hook `point`, as in Granite's blocks."""
    for name, scale_name in (("attn", "residual_contribution_scale"), ("mlp", "mlp_contribution_scale")):
        if point is block._modules.get(f"hook_{name}_out") and (key := vars(block).get(f"scaled_{name}_submodule")):
            return ScaledSublayer(block.submodules[key].original_component, getattr(block, scale_name))
    return None
