"""The settings of an engine call. They change its speed, its memory and its rounding, and nothing else."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import torch

from mechprobe.engine.kernels.matmul import Kernel

type Precision = Literal["float32", "bfloat16"]
DTYPES: dict[str, torch.dtype] = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class EngineConfig:
    """Sizes are in tokens.

    Attributes:
        dtype: The type of the arithmetic, whatever the weights are stored in.
        kernel: The matmul routine for float32 arithmetic.
        pass_size: The largest forward pass.
        tile_size: The queries in one attention call.
        max_tile_size: The same after a long prefix, where a larger tile computes few masked scores.
    """

    dtype: torch.dtype
    kernel: Kernel
    pass_size: int
    tile_size: int
    max_tile_size: int

    @classmethod
    def create(cls, device: torch.device, dtype: torch.dtype = torch.float32) -> Self:
        """On a CPU, larger passes and tiles exceed the processor's cache and gain nothing."""
        return cls(dtype, Kernel("stock"), *((512, 128, 128) if device.type == "cpu" else (4096, 256, 1024)))

    def limit_pass_size(self, pass_size: int) -> Self:
        tile_size, max_tile_size = (min(size, pass_size) for size in (self.tile_size, self.max_tile_size))
        return replace(self, pass_size=pass_size, tile_size=tile_size, max_tile_size=max_tile_size)
