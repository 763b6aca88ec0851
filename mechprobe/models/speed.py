"""How fast a model will run here, from a short timing of matmuls of its size. It needs no weights."""

from dataclasses import dataclass
from typing import Self

import torch

from mechprobe.engine import EngineConfig, Kernel, measure_kernels, measure_matmul_seconds, use_full_float32

_EFFICIENCY = 0.8  # the matmuls' share of a pass's time
_SPLIT_EFFICIENCY = 0.55  # the same on tensor cores, where all else weighs more
_UNEMBEDDED = 0.5  # the share of a study's tokens that are scored
_SAMPLED_TOGETHER = 48
_LARGEST_SIDE = 8192


@dataclass(frozen=True)
class Speed:
    device: str
    token_seconds: float  # in a full pass
    step_seconds: float  # for one step of sampling

    @classmethod
    def measure(
        cls, n_weights: int, d_model: int, d_vocab: int, device: torch.device, dtype: torch.dtype, *, half: bool
    ) -> Self:
        """`n_weights` counts those outside the embeddings. With `half`, matrices are stored in half precision."""
        shape = (min(4 * d_model, _LARGEST_SIDE), d_model)
        pass_size = EngineConfig.create(device).pass_size
        weight = torch.ones(shape, device=device, dtype=torch.bfloat16 if half else dtype)
        few, many = (torch.ones(rows, d_model, device=device, dtype=dtype) for rows in (_SAMPLED_TOGETHER, pass_size))

        def seconds_per_weight(x: torch.Tensor) -> float:
            return measure_matmul_seconds(kernel, x, weight) / weight.numel() / efficiency

        with use_full_float32():
            kernel = next(iter(measure_kernels([weight], pass_size))) if dtype == torch.float32 else Kernel("stock")
            efficiency = _SPLIT_EFFICIENCY if kernel.term_count else _EFFICIENCY
            token = seconds_per_weight(many) / pass_size * (n_weights + _UNEMBEDDED * d_model * d_vocab)
            return cls(str(device), token, seconds_per_weight(few) * (n_weights + d_model * d_vocab))

    def seconds(self, tokens: int, sampled: int) -> float:
        """For that many distinct tokens, of which some are `sampled`."""
        return (tokens - sampled) * self.token_seconds + sampled / _SAMPLED_TOGETHER * self.step_seconds
