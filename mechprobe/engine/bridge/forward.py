"""The model's own forward pass, with its own key/value cache."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache
from transformers import DynamicCache

from mechprobe.engine.bridge.architecture import get_text_config, list_other_layer_types
from mechprobe.engine.bridge.protocol import HookedModel, find_transformers_model

_CACHE_NAMES = ("cache_params", "cache", "past_key_values")


@contextmanager
def record_first_tokens(
    hooked: HookedModel, is_suspended: Callable[[], bool], record: Callable[[Tensor], None]
) -> Iterator[None]:
    """Before each forward pass, call `record` with a [batch, pos] mask of the tokens that start their sequence."""

    def inspect_inputs(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_suspended():
            return
        inputs = (*args, *(kwargs.get(name) for name in ("input_ids", "inputs_embeds", "input")))
        if not isinstance(given := next(value for value in inputs if value is not None), Tensor):
            given = hooked.to_tokens(given, prepend_bos=kwargs.get("prepend_bos"))
        batch_size, length = (given[None] if given.ndim == 1 else given).shape[:2]
        cached_length = 0
        if (cache := kwargs.get("past_kv_cache")) is not None:
            cached_length = cache.entries[0].past_keys.shape[1]
        elif (cache := kwargs.get("past_key_values")) is not None:
            cached_length = cache.get_seq_length()
        mask = kwargs.get("attention_mask")
        if not (isinstance(mask, Tensor) and mask.shape == (batch_size, cached_length + length)):
            mask = torch.ones(batch_size, cached_length + length, dtype=torch.long)
        record((mask.cumsum(1) == 1)[:, cached_length:])

    root: Any = find_transformers_model(hooked) or hooked
    with root.register_forward_pre_hook(inspect_inputs, with_kwargs=True):
        yield


def extend_cache(hooked: HookedModel, tokens: Tensor, past: Any, mask: Tensor | None) -> Any:
    """Run tokens [batch, pos] after the model's own cache `past`, which is consumed; return the cache with them in it.

    `mask` is [batch, cached and new pos], and zero on padding at the left.
    """
    if (model := find_transformers_model(hooked)) is None:
        past = past or TransformerLensKeyValueCache.init_cache(hooked.cfg, hooked.cfg.device, len(tokens))
        own_mask = torch.ones_like(tokens) if mask is None else mask[:, -tokens.shape[1] :]
        hooked(tokens, attention_mask=own_mask, past_kv_cache=past, stop_at_layer=hooked.cfg.n_layers)
        return past
    parameters = inspect.signature(type(model).forward).parameters
    name = next(name for name in _CACHE_NAMES if name in parameters)
    is_state_space = name == "cache_params"
    if past is None and not is_state_space and not list_other_layer_types(get_text_config(hooked)):
        past = DynamicCache()  # one made from the config would drop keys beyond a window that the model may not use
    options = {name: past, "attention_mask": None if is_state_space and past is not None else mask}
    if "logits_to_keep" in parameters:
        options["logits_to_keep"] = 1
    if mask is not None and "position_ids" in parameters:
        options["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
    output = model(input_ids=tokens, use_cache=True, **options)
    return next(output[name] for name in _CACHE_NAMES if name in output)


def select_cache_rows(past: Any, rows: Tensor) -> Any:
    """Return a copy of `past` with these rows of its batch."""
    if past is None:
        return None
    selected = copy.deepcopy(past)
    if isinstance(selected, TransformerLensKeyValueCache):
        selected.previous_attention_mask = selected.previous_attention_mask[rows]
        for entry in selected.entries:
            device_rows = rows.to(entry.past_keys.device)
            entry.past_keys = entry.past_keys[device_rows]
            entry.past_values = entry.past_values[device_rows]
    else:
        selected.reorder_cache(rows)
    return selected
