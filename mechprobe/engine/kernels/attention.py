"""The arithmetic of attention, for every architecture that the packed path takes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mechprobe.arrays import Bools
from mechprobe.engine.devices import upload
from mechprobe.engine.kernels.matmul import multiply_with_onednn

KEY_ALIGNMENT = 32  # mask rows are padded to a multiple of this, so that fused kernels read them in place
_MIN_SCORES_PER_HEAD = 1 << 15  # below this, one fused call is faster than a loop over key/value heads


class Softmax(NamedTuple):
    """How a layer turns dot products into a pattern."""

    scale: float
    cap: float | None = None
    sinks: Float[Tensor, "kv_head group"] | None = None  # for each head, the score of a key that has no value

    def compute_pattern(self, products: Tensor, mask: Tensor) -> Tensor:
        """`products` is [kv_head, query, group, key], and is overwritten."""
        scores = products.mul_(self.scale)
        scores = scores.div_(self.cap).tanh_() * self.cap if self.cap else scores
        scores = scores.masked_fill_(mask.isinf().unsqueeze(-2), -torch.inf)
        if self.sinks is None:
            return scores.softmax(-1, dtype=torch.float32).to(scores.dtype)
        with_sinks = torch.cat([scores, self.sinks[:, None, :, None].expand(*scores.shape[:-1], 1)], -1)
        return with_sinks.softmax(-1, dtype=torch.float32)[..., :-1].to(scores.dtype)


def compute_attention(
    queries: Float[Tensor, "kv_head query group d_head"],
    keys: Float[Tensor, "kv_head key d_head"],
    values: Float[Tensor, "kv_head key d_value"],
    mask: Float[Tensor, "*kv_head query key"],
    softmax: Softmax,
    *,
    uses_onednn: bool = False,
) -> Float[Tensor, "kv_head query group d_value"]:
    """`mask` is added to the scores. Grouped keys are never repeated."""
    head_count, query_count, group_size, _ = queries.shape
    if softmax.cap or softmax.sinks is not None:
        pattern = softmax.compute_pattern(torch.einsum("hqgd,hkd->hqgk", queries, keys), mask)
        return torch.einsum("hqgk,hkd->hqgd", pattern, values)
    if uses_onednn and query_count * group_size * keys.shape[1] >= _MIN_SCORES_PER_HEAD:
        heads = []
        for head in range(head_count):
            scores = multiply_with_onednn((queries[head] * softmax.scale).flatten(0, 1), keys[head], None)
            scores.view(query_count, group_size, -1).add_(mask.unsqueeze(1))
            heads.append(multiply_with_onednn(torch.softmax(scores, -1, out=scores), values[head].T, None))
        return torch.stack(heads).unflatten(1, (query_count, group_size))
    output = F.scaled_dot_product_attention(
        queries.transpose(1, 2),
        keys.unsqueeze(1).expand(-1, group_size, -1, -1),
        values.unsqueeze(1).expand(-1, group_size, -1, -1),
        mask[None, None] if mask.ndim == 2 else mask[:, None],
        scale=softmax.scale,
    )
    return output.transpose(1, 2)


def attend_guarded(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, softmax: Softmax) -> Tensor:
    """As `compute_attention`, but a key or value that is not finite reaches only the queries that may see it."""
    pattern = softmax.compute_pattern(torch.einsum("hqgd,hkd->hqgk", queries, keys), mask)
    output = torch.einsum("hqgk,hkd->hqgd", pattern, values.nan_to_num(0, 0, 0))
    sees_non_finite = (~values.isfinite().all(-1)[:, None, None] & ~mask.isinf()[:, None]).any(-1, keepdim=True)
    return output.masked_fill(sees_non_finite, torch.nan)


def create_mask(is_visible: Bools | Tensor, like: Tensor, key_count: int | None = None) -> Tensor:
    """Return zero where a key is visible and minus infinity elsewhere, with the type and device of `like`.

    Masked keys are appended up to `key_count`.
    """
    key_count = key_count or is_visible.shape[-1]
    mask = like.new_full((*is_visible.shape[:-1], -(-key_count // KEY_ALIGNMENT) * KEY_ALIGNMENT), -torch.inf)
    mask[..., : is_visible.shape[-1]].masked_fill_(upload(is_visible, like.device), 0)
    return mask[..., :key_count]
