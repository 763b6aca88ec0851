"""Finding the real tokens of each prompt in an ActivationCache of a padded batch."""

from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from mechprobe.errors import MechprobeError


def infer_attention_mask(cache: Any, batch_size: int, length: int) -> Bool[Tensor, "batch pos"]:
    """Return False at the padding on either side. As in TransformerLens, a run of pad tokens at an end is padding."""
    pad_token = getattr(getattr(getattr(cache, "model", None), "tokenizer", None), "pad_token_id", None)
    has_embeddings = "hook_embed" in cache.keys()  # noqa: SIM118
    if pad_token is None or pad_token >= cache.model.cfg.d_vocab or (batch_size == 1 and not has_embeddings):
        return torch.ones(batch_size, length, dtype=torch.bool, device="cpu")
    if not has_embeddings:
        raise MechprobeError(
            "The cache has no 'hook_embed', so its padding cannot be found. Cache it too, or pass attention_mask=."
        )
    embeddings = cache["hook_embed"]
    with torch.no_grad():
        pad_embedding = cache.model.embed(torch.tensor([[pad_token]], device=cache.model.cfg.device))
    is_pad = (embeddings == pad_embedding.to(embeddings)).all(-1).cpu()
    leading, trailing = is_pad.cumprod(1).sum(1), is_pad.flip(1).cumprod(1).sum(1)
    if batch_size == 1 and trailing.item() == 1:  # its own end-of-text token
        trailing -= 1
    if trailing.min() > 0:
        raise MechprobeError("Every prompt ends in the pad token, so the padding is ambiguous. Pass attention_mask=.")
    leading -= leading.min()  # the pad token can also be the BOS
    positions = torch.arange(length, device="cpu")
    return (positions >= leading[:, None]) & (positions < length - trailing[:, None])
