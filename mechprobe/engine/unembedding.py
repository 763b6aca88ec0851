"""From the residual stream to logits, only at the positions and for the tokens that are read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechprobe.arrays import Ints
from mechprobe.engine.bridge.norms import LinearNorm
from mechprobe.engine.bridge.protocol import HookedModel, find_transformers_model
from mechprobe.engine.devices import has_float64, select_rows, upload
from mechprobe.engine.kernels.matmul import Matmul
from mechprobe.engine.kernels.precision import get_stored_weight
from mechprobe.engine.sizes import get_vocabulary_block_size


@dataclass(frozen=True)
class Logits:
    """On the plain path, `states` are already logits.

    Attributes:
        unembed: From states and a slice of the vocabulary to a new tensor [pos, token].
        unembed_tokens: From states and one token for each to logits [pos].
    """

    states: Float[Tensor, "pos width"]
    d_vocab: int
    unembed: Callable[[Tensor, slice], Tensor] = lambda states, vocabulary: states[:, vocabulary].clone()
    unembed_tokens: Callable[[Tensor, Tensor], Tensor] = lambda states, tokens: states.gather(1, tokens[:, None])[:, 0]

    def compute_token_logits(self, rows: Ints, tokens: Ints) -> Float[Tensor, " pos"]:
        """Return the logit of tokens[i] at rows[i], without reading the rest of the vocabulary."""
        return self.unembed_tokens(
            select_rows(self.states, rows), upload(tokens.astype(int), self.states.device)
        ).float()

    def compute_rows(self, rows: Ints) -> Float[Tensor, "pos d_vocab"]:
        return self.unembed(select_rows(self.states, rows), slice(None)).float()

    def log_probs(self, rows: Ints, tokens: Ints) -> Float[Tensor, " pos"]:
        """Return log P(tokens[i]) at rows[i], in float64 if the device has it. Each row is unembedded once."""
        unique_rows, inverse = np.unique(rows, return_inverse=True)
        states = select_rows(self.states, unique_rows)
        block_size = get_vocabulary_block_size(states.device, len(unique_rows), states.shape[1])
        maxima, sums, token_logits, token_indices = [], [], [], []
        for start in range(0, self.d_vocab, block_size):
            logits = self.unembed(states, slice(start, start + block_size)).float()
            if len(indices := np.flatnonzero((tokens >= start) & (tokens < start + block_size))):
                block_rows, columns = upload(np.stack([inverse[indices], tokens[indices] - start]), logits.device)
                token_logits.append(logits[block_rows, columns])
                token_indices.append(indices)
            maxima.append(logits.detach().amax(-1, keepdim=True).clamp_(min=torch.finfo(torch.float32).min))
            sums.append(logits.sub_(maxima[-1]).exp_().sum(-1, keepdim=True))
            del logits  # before the next block is allocated
        dtype = torch.float64 if has_float64(states.device) else torch.float32
        maximum = (block_maxima := torch.cat(maxima, -1).to(dtype)).amax(-1, keepdim=True)
        log_sum = (torch.cat(sums, -1).to(dtype).log() + (block_maxima - maximum)).logsumexp(-1)
        ordered = select_rows(torch.cat(token_logits), np.argsort(np.concatenate(token_indices)))
        return ordered - select_rows(maximum[:, 0], inverse) - select_rows(log_sum, inverse)


class Unembedding:
    """The model's final norm and output projection, for every backend and readout. Valid while the engine is active.

    Attributes:
        weight: [d_vocab, d_model], in the type that it is stored in.
        transform: What the model does to the projection's output, such as soft-capping.
    """

    def __init__(self, hooked: HookedModel, matmul: Matmul, dtype: torch.dtype) -> None:
        self._matmul, self._dtype = matmul, dtype
        self._final_norm = getattr(hooked, "ln_final", None) or nn.Identity()
        if find_transformers_model(hooked) is not None:
            head, adapter = hooked.unembed.original_component, getattr(hooked, "adapter")  # noqa: B009
            self.weight, self.bias = get_stored_weight(head, "weight"), head.bias
            self.transform: Callable[[Tensor], Any] = adapter.apply_output_logits_transform
        else:
            cap = hooked.cfg.output_logits_soft_cap
            self.weight, self.bias = get_stored_weight(hooked.unembed, "W_U").T, hooked.unembed.b_U
            self.transform = (lambda x: cap * (x / cap).tanh()) if cap > 0 else lambda x: x

    def apply_final_norm(self, states: Float[Tensor, "pos d_model"]) -> Tensor:
        return self._final_norm(upload(states, self.weight.device).to(self._dtype)[None])[0]

    def linearize_norm(self) -> LinearNorm:
        return LinearNorm.from_module(self._final_norm, self.weight[0].to(self._dtype))

    def multiply_weight(self, vectors: Tensor) -> Tensor:
        """Return `vectors @ weight.T`, without the norm, the bias and the transform."""
        return self._matmul(upload(vectors, self.weight.device).to(self._dtype), self.weight)

    def create_logits(self, states: Float[Tensor, "pos d_model"], *, is_normalized: bool = False) -> Logits:
        normalized = states if is_normalized else self.apply_final_norm(states)
        return Logits(normalized.to(self.weight.device), len(self.weight), self._unembed, self._unembed_tokens)

    def _unembed(self, states: Tensor, vocabulary: slice) -> Tensor:
        bias = None if self.bias is None else self.bias[vocabulary]
        return self.transform(self._matmul(states, self.weight[vocabulary], bias))

    def _unembed_tokens(self, states: Tensor, tokens: Tensor) -> Tensor:
        logits = (states.float() * self.weight.detach()[tokens].float()).sum(-1)
        return self.transform(logits if self.bias is None else logits + self.bias.detach()[tokens])
