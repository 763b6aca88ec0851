"""Putting a checkpoint or a model in memory behind TransformerLens, and checking the result. `kind` is its class."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from mechprobe.engine import (
    CPU,
    SELF_TEST_TOKENS,
    Precision,
    cast_weights,
    list_modules,
    require_user_code_runs,
    store_for_onednn,
)
from mechprobe.errors import DeviceError, MechprobeError
from mechprobe.models.adapters import has_adapters, merged
from mechprobe.models.bridge import build_bridge, enable_user_code
from mechprobe.models.checkpoint import Checkpoint, explained, open_adapter
from mechprobe.models.loaded import HALF_WEIGHTS_PASS_SIZE, LoadedModel
from mechprobe.models.placement import DeviceMap, Footprint, Placement, Weights, place
from mechprobe.models.reference import Reference
from mechprobe.models.source import SourceMonitor, copy_module_tree
from mechprobe.text.tokenizer import with_makers_rules

log = logging.getLogger("mechprobe")

_PLAIN_TYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_DOUBTFUL = "mps"
_SELF_TEST_TEXT = (
    "My aunt keeps bees behind the old mill, and in June she asked me whether a hive could be moved at night. I said "
    "yes, though I had no idea. We wrapped the box in a wet sheet, carried it 240 metres uphill, and set it down "
    "facing east. Is that safe? A doctor would have told us to wear gloves; a banker would have asked what the honey "
    "was worth. No one was stung. By morning, about 3% of the bees had flown back to the empty stand, where they "
    "waited, patiently and wrongly, for a door that was no longer there."
)


def from_checkpoint[Kind: LoadedModel](
    kind: type[Kind],
    checkpoint: Checkpoint,
    device: str | torch.device | None,
    device_map: DeviceMap,
    precision: Precision,
    weights: Weights,
) -> Kind:
    """MPS has known faults, so where it was not asked for and fails its check, the model goes to the CPU."""
    place(checkpoint, device, device_map, precision, weights)  # to refuse before a long download
    checkpoint = checkpoint.download()  # only its files show that it mixes types, and so must be held in float32
    placement = place(checkpoint, device, device_map, precision, weights)
    try:
        return _placed(kind, checkpoint, placement, precision)
    except DeviceError as error:
        if device is not None or placement.device.type != _DOUBTFUL:
            raise
        log.warning("%s Going on with the CPU.", error.finding)
    return from_checkpoint(kind, checkpoint, CPU, None, precision, weights)


def bare_weights(
    family: Sequence[Checkpoint], device: str | None, device_map: DeviceMap, precision: Precision, weights: Weights
) -> Any:
    """The transformers model under several adapters, placed with room to merge any one of them beside it."""
    largest = max(family, key=lambda checkpoint: Footprint(checkpoint, half=True, keeps_base=True).weight_bytes)
    place(largest, device, device_map, precision, weights, keeps_base=True)  # to refuse before a long download
    placement = place(largest.download(), device, device_map, precision, weights, keeps_base=True)
    with explained(largest.base):
        bare = replace(largest, adapter=None)
        return bare.read_weights(placement.footprint.dtype, placement.device_map or placement.device)


def _placed[Kind: LoadedModel](
    kind: type[Kind], checkpoint: Checkpoint, placement: Placement, precision: Precision
) -> Kind:
    with explained(checkpoint.name):
        original = checkpoint.read_weights(placement.footprint.dtype, placement.device_map or placement.device)
        model = _bridged(kind, original, checkpoint.tokenizer, checkpoint.name, precision)
    model.revision = checkpoint.revision
    select_kernel(model)
    if placement.footprint.dtype != torch.float32 and precision == "float32" and placement.device == CPU:
        model.engine.configure(pass_size=HALF_WEIGHTS_PASS_SIZE)
    if not placement.footprint.half and model.engine.config.kernel.name == "onednn":
        store_for_onednn(model.engine.hooked.blocks)
    return model


def from_memory[Kind: LoadedModel](
    kind: type[Kind], given: Any, adapter: str | Path | None, tokenizer: Any, precision: Precision
) -> Kind:
    _require_unquantised(list_modules(given))
    if hasattr(given, "hook_dict"):
        if adapter is not None or any(type(module).__module__.startswith("peft.") for module in list_modules(given)):
            raise MechprobeError("An adapter goes on a name, a folder or a transformers model, not on TransformerLens.")
        own_tokenizer = with_makers_rules(given.tokenizer if tokenizer is None else tokenizer)
        if getattr(given.cfg, "attention_dir", "causal") != "causal":
            raise MechprobeError(f"{given.cfg.model_name} is not a causal language model.")
        select_kernel(model := kind(given, tokenizer=own_tokenizer, name=given.cfg.model_name, precision=precision))
        return model
    name = str(adapter or given.config.name_or_path or type(given).__name__)
    if given.config.is_encoder_decoder or given.get_output_embeddings() is None:
        raise MechprobeError(f"{name} is not a causal language model. Load it with AutoModelForCausalLM.")
    if adapter is not None and has_adapters(given):
        raise MechprobeError("This model has an adapter already. Leave out adapter=, or hand in the base model.")
    with explained(name):
        original = copy_module_tree(given).eval()
        original.set_attn_implementation("eager")
        if adapter is not None:
            original = open_adapter(adapter).attach(original)
        model = _bridged(kind, original, with_makers_rules(tokenizer), name, precision)
    select_kernel(model)
    # A tied unembedding may share the user's tensor while the embedding has an upcast copy of it.
    half_head = getattr(model.engine.hooked.unembed.original_component, "parametrizations", {}).values()
    modules = [module for module in list_modules(model.engine.hooked) if module not in half_head]
    model.engine.require_current = SourceMonitor(given, modules).require_unchanged
    return model


def select_kernel(model: LoadedModel) -> None:
    """Errors are measured on prose, and on random tokens, whose log-probabilities are far lower."""
    cfg = model.engine.hooked.cfg
    prose = [] if model.tokenizer is None or model.engine.device == CPU else model.tokens(_SELF_TEST_TEXT)
    noise = np.random.default_rng(0).integers(cfg.d_vocab, size=max(1, SELF_TEST_TOKENS - len(prose)))
    model.engine.select_kernel([np.array(ids)[: cfg.n_ctx] % cfg.d_vocab for ids in (prose, noise) if len(ids)])


def _bridged[Kind: LoadedModel](
    kind: type[Kind], original: Any, tokenizer: Any, name: str, precision: Precision
) -> Kind:
    """Replaces the modules of `original`."""
    reference = Reference.of(name, original)
    original = merged(original) if has_adapters(original) else original
    _require_unquantised(list(original.modules()))
    hooked = build_bridge(original, tokenizer, name)
    model = kind(hooked, tokenizer=tokenizer, name=name, precision=precision)
    if precision == "float32":
        cast_weights(hooked, list_modules(hooked), torch.float32)  # never undone, so `model.hooked` is exact too
        hooked.cfg.dtype = torch.float32
    with model.arithmetic("float32"), model.engine.activate():
        enable_user_code(hooked, reference.tokens)
        with require_user_code_runs(hooked):
            logits = hooked(reference.tokens)
        model.bridge_error = reference.require_same(logits)
    return model


def _require_unquantised(modules: list[nn.Module]) -> None:
    """Upcasting a quantised weight would leave out its scales."""
    for module in modules:
        types = [weight.dtype for weight in module._parameters.values() if weight is not None]
        if module.__dict__.get("hf_quantizer") or any(dtype not in _PLAIN_TYPES for dtype in types):
            raise MechprobeError(
                "This model's weights are quantised, which mechprobe cannot read exactly. Load its unquantised "
                "version, or an FP8 or MXFP4 checkpoint by its name."
            )
