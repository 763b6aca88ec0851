"""The part of TransformerLens's interface that mechprobe uses, for `TransformerBridge` and `HookedTransformer`."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint


class LensConfig(Protocol):
    model_name: str
    device: str
    dtype: torch.dtype
    n_ctx: int
    n_devices: int
    n_heads: int
    n_key_value_heads: int | None
    n_layers: int
    d_head: int
    d_mlp: int
    d_model: int
    d_vocab: int
    normalization_type: str | None
    output_logits_soft_cap: float


class HookedModel(Protocol):
    """Blocks and components differ by architecture, so their own attributes are untyped."""

    cfg: LensConfig
    blocks: Any
    unembed: Any
    tokenizer: Any
    hook_dict: Mapping[str, HookPoint]
    W_E: Tensor
    _modules: dict[str, Any]

    def __call__(self, tokens: Tensor, **options: Any) -> Tensor: ...
    def run_with_cache(self, tokens: Tensor, **options: Any) -> tuple[Tensor, Any]: ...
    def to_tokens(self, text: Any, **options: Any) -> Tensor: ...
    def get_submodule(self, name: str) -> nn.Module: ...
    def parameters(self) -> Iterator[nn.Parameter]: ...


def find_transformers_model(hooked: HookedModel) -> Any:
    """Return the transformers model inside a bridge, or None for a `HookedTransformer`."""
    return getattr(hooked, "original_model", None)
