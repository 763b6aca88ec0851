"""Building a TransformerBridge around a transformers model, for text only."""

import copy
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from transformer_lens.model_bridge.architecture_adapter import ArchitectureAdapter
from transformer_lens.model_bridge.generalized_components.base import GeneralizedComponent
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformer_lens.model_bridge.sources.transformers import determine_architecture_from_hf_config

from mechprobe.engine import HookedModel, find_transformers_model, find_user_modules, track_skipped
from mechprobe.errors import MechprobeError
from mechprobe.text.tokenizer import copy_for_bridge

# Classes that TransformerLens has no adapter for, with the architecture whose adapter fits their modules.
_EQUIVALENT_ARCHITECTURES = {
    "Gemma3nForCausalLM": "Gemma3nForConditionalGeneration",
    "Gemma4UnifiedForCausalLM": "Gemma4ForCausalLM",
    "MinistralForCausalLM": "MistralForCausalLM",
    "PhimoeForCausalLM": "PhiMoEForCausalLM",
}


def build_bridge(model: Any, tokenizer: Any, name: str) -> Any:
    """Wrap the modules of `model` in place. `boot_transformers` is avoided, since it can run `pip install`."""
    config = copy.deepcopy(model.config)
    class_name = next(cls.__name__ for cls in type(model).__mro__ if cls.__module__.startswith("transformers"))
    config.architectures = [_EQUIVALENT_ARCHITECTURES.get(class_name, class_name)]
    try:
        architecture = determine_architecture_from_hf_config(config)
    except ValueError:
        raise MechprobeError(f"TransformerLens has no adapter for {class_name}, so {name} cannot be read.") from None
    _number_blocks(model, name)

    def fit_component_mapping(adapter: Any) -> None:
        mapping = adapter.component_mapping
        if class_name == "Gemma3nForCausalLM":
            for component in mapping.values():
                component.name = component.name.replace("model.language_model.", "model.")
        if "rotary_emb" in mapping and getattr(model.get_decoder(), "rotary_emb", True) is None:
            del mapping["rotary_emb"]  # a model without position embeddings, as Granite 4's hybrids are

    entry_device = model.get_input_embeddings().weight.device
    try:
        # Adapters of multimodal models require torchvision or timm, which only their image processors use.
        with patch.object(ArchitectureAdapter, "_check_required_libraries", lambda _: None, create=True):
            hooked = build_bridge_from_module(
                model,
                architecture,
                hf_config=config,
                tokenizer=None if tokenizer is None else copy_for_bridge(tokenizer),
                model_name=name,
                post_adapter_hook=fit_component_mapping,
            )
    except (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise MechprobeError(
            f"TransformerLens does not support {class_name} with this config and these modules: {cause}"
        ) from error
    if entry_device.type != "meta":
        hooked.cfg.device = str(entry_device)
    hooked.cfg.n_devices = len({weight.device for weight in model.parameters()})
    return hooked


def enable_user_code(hooked: HookedModel, tokens: Tensor) -> None:
    """Make the bridge call the modules with user code that it would otherwise replace by its own implementation."""
    if not (user_modules := find_user_modules(hooked)):
        return
    with track_skipped(user_modules) as skipped:
        hooked(tokens)
    wrappers = [
        module for module in find_transformers_model(hooked).modules() if isinstance(module, GeneralizedComponent)
    ]
    for wrapper in wrappers:
        can_delegate = wrapper.original_component is not None and "hook_in" in wrapper._modules
        if can_delegate and not wrapper.is_list_item and not skipped.keys().isdisjoint(wrapper.modules()):
            vars(wrapper)["forward"] = partial(GeneralizedComponent.forward, wrapper)
            if (fused := wrapper._modules.get("qkv")) is not None:  # which has no hook points, as it was never called
                vars(fused)["forward"] = partial(_call_original, fused)


def _call_original(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapper.original_component(*args, **kwargs)


def _number_blocks(model: Any, name: str) -> None:
    """Layer indices must identify blocks, also after the user has deleted or repeated some."""
    blocks = getattr(model.get_decoder(), "layers", None) or getattr(model.get_decoder(), "h", None)
    if not isinstance(blocks, nn.ModuleList):
        return
    if len(blocks) != (layer_count := model.config.get_text_config().num_hidden_layers):
        raise MechprobeError(
            f"{name} has {len(blocks)} blocks, but config.num_hidden_layers={layer_count}. Update the config."
        )
    if len(set(blocks)) < len(blocks):
        raise MechprobeError(f"{name} uses one block module at several layers. Give each layer a copy.deepcopy of it.")
    numbered: dict[Any, int] = {
        module: index
        for index, block in enumerate(blocks)
        for module in block.modules()
        if vars(module).get("layer_idx")
    }
    if any(module.layer_idx >= layer_count for module in numbered):  # which would lie outside the key/value cache
        for module, index in numbered.items():
            module.layer_idx = index
