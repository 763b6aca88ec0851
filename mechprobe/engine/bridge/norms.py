"""A norm layer as the linear map that it is once its divisor is known."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class LinearNorm:
    """norm(x) = gain * centre(x) / divisor + shift. All but the divisor are inferred from test inputs."""

    gain: Tensor
    shift: Tensor
    centres: bool

    @classmethod
    def from_module(cls, norm: Callable[[Tensor], Tensor], like: Tensor) -> Self:
        """`like` is [d_model], on the layer's device."""
        signs = 1 - 2 * (torch.arange(len(like), device=like.device) % 2).to(like)
        shift, even, odd = norm(torch.stack([0 * signs, signs**2, signs])[None])[0].cpu().double()
        return cls((odd - shift) * signs.cpu(), shift, bool((even - shift).norm() < 1e-3 * (odd - shift).norm()))

    def subtract_mean(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centres else x

    def pull_back(self, axes: Tensor, before: Tensor, after: Tensor) -> tuple[Tensor, float]:
        """Return vectors whose dot product with a part of `before` is its contribution to `after` along `axes`.

        All are [pos, d_model]. Also returns how far `after` is from being this norm of `before`, relative to its size.
        """
        scaled = self.gain * self.subtract_mean(before)
        unshifted = after - self.shift
        factor = (scaled * unshifted).sum(-1, keepdim=True) / scaled.square().sum(-1, keepdim=True).clamp(min=1e-300)
        mismatch = (factor * scaled - unshifted).norm() / unshifted.norm().clamp(min=1e-300)
        return self.subtract_mean(self.gain * axes) * factor, float(mismatch)
