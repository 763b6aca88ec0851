"""`mp.load`: from a name, a folder or a model in memory to a checked Model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mechprobe.engine import DTYPES, Precision
from mechprobe.errors import MechprobeError
from mechprobe.models.checkpoint import Checkpoint
from mechprobe.models.loading import from_checkpoint, from_memory
from mechprobe.models.placement import DeviceMap, Weights
from mechprobe.text.tokenizer import with_makers_rules
from mechprobe.toolkit.model import Model


def load(
    model: str | Path | Checkpoint | nn.Module,
    *,
    adapter: str | Path | None = None,
    tokenizer: Any = None,
    template: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    device_map: DeviceMap = None,
    precision: Precision = "float32",
    weights: Weights = "auto",
    revision: str | None = None,
) -> Model:
    """Load a model, or take one in memory, which is left as it was found.

    Loading never runs remote code. Hooks, replaced `forward` methods and module classes of your own act, or are refused
    by name. Make such changes to a transformers model before loading, or on `model.hooked` at any time.

    Adapters are merged into float32 copies of the weights that they change. FP8 and MXFP4 checkpoints are dequantised
    with their scales; other kinds are refused, as is FP8 with partial blocks. After a failed request to the Hub,
    loading stops unless the cache has the answer; with `HF_HUB_OFFLINE=1` the cache counts as the whole repository.
    Mistral's Tekken tokenizer gets its own rule for splitting text, though it is often published with another model's.

    Args:
        model: A hub name or directory, of a model or an adapter; or a transformers model, `PeftModel`,
            `TransformerBridge` or `HookedTransformer`.
        adapter: A peft adapter's hub name or directory. It needs the extra `adapters`.
        tokenizer: Needed for text with a transformers model in memory.
        template: Options of the chat template; a misspelt one is refused. With `{"enable_thinking": True}`, `generate`
            lets the model think.
        device: By default the accelerator that torch finds, or else the CPU.
        device_map: `auto` spreads the model over several GPUs.
        precision: Of the arithmetic. `bfloat16` is faster, and can change the sign of a small effect. Autocast and TF32
            are always suspended.
        weights: `half` keeps a half-precision checkpoint's matrices as stored, which saves memory and gives the same
            numbers; they cannot then be edited in place. `auto` does so for bfloat16 on a GPU, and wherever `float32`
            would take over 8 GiB or leave under 30% of the memory free.
        revision: A commit or branch on the hub.
    """
    if precision not in DTYPES or weights not in ("auto", "float32", "half"):
        raise MechprobeError("precision is 'float32' or 'bfloat16', and weights is 'auto', 'float32' or 'half'.")
    if not (tokenizer is None or (hasattr(tokenizer, "encode") and not isinstance(tokenizer, str))):
        raise MechprobeError("tokenizer= takes a tokenizer from transformers.AutoTokenizer.")
    if not isinstance(template, Mapping | None):
        raise MechprobeError("template= takes the chat template's options, as in {'enable_thinking': True}.")
    if isinstance(model, str | Path):
        model = Checkpoint.open(model, revision, adapter)
    if isinstance(model, Checkpoint):
        checkpoint = model if tokenizer is None else replace(model, tokenizer=with_makers_rules(tokenizer))
        loaded = from_checkpoint(Model, checkpoint, device, device_map, precision, weights)
    elif hasattr(model, "hook_dict") or hasattr(model, "get_input_embeddings"):
        loaded = from_memory(Model, model, adapter, tokenizer, precision)
        if device_map is not None or (device and torch.device(device).type != loaded.engine.device.type):
            raise MechprobeError("A model that is handed in stays where it is. Move it first, with .to(device).")
    else:
        raise MechprobeError(
            "mp.load takes a name, a folder, a transformers model, a PeftModel, a TransformerBridge or a "
            f"HookedTransformer, not {type(model).__name__}."
        )
    if getattr(loaded.engine.hooked.cfg, "attention_dir", "causal") != "causal":
        raise MechprobeError(f"{loaded.name} is not a causal language model.")
    loaded.template = dict(template or {})
    _ = loaded.renderer, loaded.why_plain()  # a misspelt option fails now, and the first read is as fast as the rest
    return loaded
