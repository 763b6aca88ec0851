"""Telling one model from another, by all its weights and all its tokenizer's rules. Adapters are in the weights."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from mechprobe.engine import HookedModel, list_modules

_SAMPLED = 64  # values of each weight that are looked at again before every use of a remembered digest
# The name of a projection in a bridge (`attn.q.`) or a HookedTransformer (`attn.W_Q`, `attn._b_K`).
_ROLE = re.compile(r"\b(?:attn|mlp)\.(?:_?[Wb]_)?(qkv|q|k|v|o|gate|in|out)\b", re.IGNORECASE)


class Identity(NamedTuple):
    weights: str
    tokenizer: str


class _Remembered(NamedTuple):
    marks: list[Any]
    samples: list[bytes]
    digest: str


_weights_of: WeakKeyDictionary[HookedModel, _Remembered] = WeakKeyDictionary()


def tokenizer_digest(tokenizer: Any) -> str:
    """Of all that decides which ids a text gets. BOS and padding are left out, as TransformerLens changes them."""
    if tokenizer is None:
        return ""
    if hasattr(tokenizer, "backend_tokenizer"):
        whole = json.loads(tokenizer.backend_tokenizer.to_str())
        # Unset fields come and go between versions of the library.
        model = {key: value for key, value in whole["model"].items() if value}
        rules = [model, whole["normalizer"], whole["pre_tokenizer"], whole["added_tokens"]]
    else:
        rules = [tokenizer.get_vocab()]
    return hashlib.sha256(json.dumps(rules, sort_keys=True).encode()).hexdigest()[:32]


def weights_digest(hooked: HookedModel, *, afresh: bool = False) -> str:
    """Of every value of every weight, whatever its storage type, layout, device or TransformerLens class.

    It is remembered until a weight is replaced, torch counts a write to one, or a sample of one changes.
    """
    weights = [w for module in list_modules(hooked) for w in _own_weights(module) if not w.is_meta and w.numel()]
    marks = [(w.data_ptr(), None if w.is_inference() else w._version) for w in weights]
    samples = _samples(weights)
    known = _weights_of.get(hooked)
    if afresh or known is None or (known.marks, known.samples) != (marks, samples):
        known = _weights_of[hooked] = _Remembered(marks, samples, _digest(hooked))
    return known.digest


def _own_weights(module: nn.Module) -> Iterator[Tensor]:
    """Parameters, and what transformers' modules save beside them, such as a router's bias."""
    yield from (weight for weight in module._parameters.values() if weight is not None)
    if module._buffers and type(module).__module__.startswith("transformers."):
        saved = (b for name, b in module._buffers.items() if name not in module._non_persistent_buffers_set)
        yield from (buffer for buffer in saved if buffer is not None and buffer.is_floating_point())


@torch.no_grad()
def _samples(weights: list[Tensor]) -> list[bytes]:
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for weight in weights:
        count = min(_SAMPLED, weight.numel())
        # A step that divides no side of a matrix crosses its rows and its columns.
        step = max(1, (weight.numel() - 1) // count - 1 | 1) if 0 not in weight.stride() else 0
        alike.setdefault((weight.device, weight.dtype), []).append(weight.as_strided((count,), (step,)))
    return [torch.cat(parts).view(torch.uint8).cpu().numpy().tobytes() for parts in alike.values()]


def _digest(hooked: HookedModel) -> str:
    """Each weight counts with its place: its block, and its role there where both classes have a name for that."""
    places: dict[int, tuple[int, str]] = {}
    for layer, block in enumerate(hooked.blocks):
        for name, parameter in nn.Module.named_parameters(block, remove_duplicate=False):
            if projection := _ROLE.search(name):
                kind = " bias" if re.search(r"bias$|\._?b_", name) else ""
                places[id(parameter)] = (layer, projection.group(1).lower() + kind)
            else:
                places.setdefault(id(parameter), (layer, ""))
    found = set()  # a set, so that tied weights count once whether or not they share memory
    for weight in {id(w): w for module in list_modules(hooked) for w in _own_weights(module)}.values():
        layer, role = places.get(id(weight), (-1, ""))
        # A bridge runs the parts of a fused projection, and both classes fill in biases that are all zero.
        if not role.startswith("qkv") and not weight.is_meta and weight.any():
            found.add((layer, role, _checksum(_as_matrix(weight.detach(), role))))
    return hashlib.sha256(repr(sorted(found)).encode()).hexdigest()[:32]


def _as_matrix(weight: Tensor, role: str) -> Tensor:
    """A HookedTransformer keeps heads on an axis of their own."""
    if role.endswith("bias"):
        return weight.reshape(1, -1)
    if role in ("q", "k", "v") and weight.ndim == 3:
        return weight.transpose(0, 1).flatten(1)
    return weight.flatten(0, -2) if weight.ndim > 1 else weight.reshape(1, -1)


def _checksum(matrix: Tensor) -> str:
    """Of the sums of the float32 bits along each row and each column, which transposing only swaps."""
    if matrix.stride(-1) != 1:
        matrix = matrix.T
    rows = []
    columns = torch.zeros(matrix.shape[1], dtype=torch.int64, device=matrix.device)
    for part in matrix.split(256):
        bits = part.float().view(torch.int32).long()
        rows.append(bits.sum(1))
        columns += bits.sum(0)
    sums = sorted(side.cpu().numpy().tobytes() for side in (torch.cat(rows), columns))
    return hashlib.sha256(b"".join(sums)).hexdigest()
