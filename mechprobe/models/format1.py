"""How format 1 told models apart. A direction or run stored in it can be matched to its model in no other way."""

import hashlib
import json
from typing import Any

import torch
from torch import Tensor

from mechprobe.engine import HookedModel, get_text_config, list_modules


def signature(hooked: HookedModel) -> str:
    """Of a direction: sixteen rows each of the embedding and of the first and last MLP's output."""
    blocks = [hooked.blocks[0], hooked.blocks[-1]]
    digest = hashlib.sha256()
    for matrix in [hooked.W_E, *(getattr(getattr(block, "mlp", None), "W_out", None) for block in blocks)]:
        if isinstance(matrix, Tensor) and not matrix.is_meta:
            digest.update(matrix.detach()[:: -(-len(matrix) // 16)].bfloat16().float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def old_weights_digest(hooked: HookedModel) -> str:
    """Of a run: every weight, wherever it stands in the model."""
    found = []
    weights = {id(p): p for m in list_modules(hooked) for p in m._parameters.values() if p is not None}
    if getattr(
        get_text_config(hooked), "tie_word_embeddings", False
    ):  # with half weights, the two are separate tensors
        head = hooked.unembed.original_component
        if "parametrizations" in head._modules and torch.equal(head.weight, hooked.W_E):
            del weights[id(head.parametrizations.weight.original)]
    for weight in weights.values():
        if not weight.is_meta:
            digest = hashlib.sha256()
            for part in weight.detach().reshape(len(weight) if weight.ndim else 1, -1).split(256):
                bits = part.float().contiguous().view(torch.int32)
                digest.update(torch.cat([bits.sum(0), bits.sum(1)]).cpu().numpy().tobytes())
            found.append(digest.digest())
    return hashlib.sha256(b"".join(sorted(found))).hexdigest()[:32]


def old_tokenizer_digest(tokenizer: Any) -> str:
    """Of a run: the vocabulary and how text is split, without the merges."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = [repr(getattr(backend, part, None)) for part in ("normalizer", "pre_tokenizer")]
    return hashlib.sha256(json.dumps([tokenizer.get_vocab(), rules], sort_keys=True).encode()).hexdigest()[:32]
