"""The matmul routines of a pass. Each takes a weight in the type that it is stored in."""

import time
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from mechprobe.engine.kernels.matvec import compute_matvec, compute_threaded_matvec
from mechprobe.engine.kernels.split import FEW_ROWS, multiply_terms, split_terms

_TERM_COUNTS = {"two terms": 2, "three terms": 3}
_DESCRIPTIONS = {
    "stock": "native float32",
    "onednn": "native float32 on oneDNN",
    "two terms": "two bfloat16 terms",
    "three terms": "three bfloat16 terms",
}
_FLOAT64_BLOCK_ROWS = 512
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
CHUNK_SIZES = (4096, 2048, 1024, 512)


@dataclass(frozen=True)
class Kernel:
    """A matmul routine.

    Attributes:
        chunk_size: How many leading products of a split kernel the tensor cores accumulate in one call. They round
            toward zero, so shorter chunks are more exact.
        few_rows_chunk_size: The same for inputs of fewer than `FEW_ROWS` rows, where each call costs a launch.
    """

    name: Literal["stock", "onednn", "two terms", "three terms", "float64"]
    chunk_size: int = CHUNK_SIZES[0]
    few_rows_chunk_size: int = CHUNK_SIZES[0]

    @property
    def term_count(self) -> int:
        """0 unless the kernel splits its input into bfloat16 terms."""
        return _TERM_COUNTS.get(self.name, 0)

    def __str__(self) -> str:
        description = _DESCRIPTIONS.get(self.name, self.name)
        return f"{description} in chunks of {self.chunk_size}" if self.term_count else description


class Matmul:
    """`F.linear` in the input's type, differentiable in the input alone. Only float32 inputs use `kernel`.

    With `may_compile`, a single row on a CPU is multiplied with a half-precision weight by generated code.
    """

    def __init__(self, kernel: Kernel, *, may_compile: bool = False) -> None:
        self.kernel, self._may_compile = kernel, may_compile
        self.last_rotation: tuple[Tensor, Tensor] | None = None  # rotary cosines and their matrices, which layers share
        self._last_split: tuple[Tensor, Tensor] | None = None  # an input and its terms, which projections share

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if torch.is_grad_enabled():
            weight, bias = weight.detach(), None if bias is None else bias.detach()
            if x.requires_grad:
                return _InputGradientMatmul.apply(x.flatten(0, -2), self, weight, bias).unflatten(0, x.shape[:-1])
        if self.uses_onednn(x, weight):
            return multiply_with_onednn(x, weight, bias)
        if self.kernel.name == "float64":
            output = _multiply_in_blocks(x, weight, torch.float64)
        elif self.kernel.term_count and self._should_split(x, weight):
            output = self._multiply_split(x, weight)
        elif weight.dtype == x.dtype:
            if not (x.is_cpu and x.numel() == x.shape[-1]):
                return F.linear(x, weight, bias)
            output = compute_threaded_matvec(x, weight)
        elif self._uses_matvec(x, weight):
            output = compute_matvec(x, weight)
        else:
            output = _multiply_in_blocks(x, weight)
        return output if bias is None else output.add_(bias)

    def uses_onednn(self, x: Tensor, weight: Tensor) -> bool:
        """oneDNN repacks the weight on each call, which is slower than the other routines for a single row.

        Without AVX-512 it takes twice as long on an input-major float32 weight, as in a backward pass. For a weight
        with gaps between its rows, such as a slice of a fused projection, it has only a scalar kernel.
        """
        if self.kernel.name != "onednn" or x.dtype != torch.float32 or not x.is_cpu:
            return False
        is_half = weight.dtype != x.dtype
        if x.numel() == x.shape[-1] and (not is_half or self._uses_matvec(x, weight)):
            return False
        return weight.is_contiguous() or ((is_half or _HAS_AVX512) and weight.T.is_contiguous())

    def _uses_matvec(self, x: Tensor, weight: Tensor) -> bool:
        return self._may_compile and x.is_cpu and x.numel() == x.shape[-1] and weight.is_contiguous()

    def _should_split(self, x: Tensor, weight: Tensor) -> bool:
        """With few rows, splitting a weight that is not in bfloat16 would cost more than the native matmul."""
        return x.dtype == torch.float32 and (weight.dtype == torch.bfloat16 or x.numel() >= FEW_ROWS * x.shape[-1])

    def _multiply_split(self, x: Tensor, weight: Tensor) -> Tensor:
        if self._last_split is None or self._last_split[0] is not x:
            self._last_split = None  # frees the old terms before the new ones are allocated
            self._last_split = x, split_terms(x.flatten(0, -2), self.kernel.term_count)
        terms = self._last_split[1]
        chunk_size = self.kernel.few_rows_chunk_size if terms.shape[1] < FEW_ROWS else self.kernel.chunk_size
        output = multiply_terms(terms, weight, chunk_size)
        return output if x.ndim == 2 else output.view(*x.shape[:-1], -1)  # autograd forbids writing to such a view


class _InputGradientMatmul(torch.autograd.Function):
    """Holds no activation and no upcast weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matmul: Matmul, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.matmul, ctx.weight = matmul, weight
        return matmul(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.matmul(gradient.contiguous(), ctx.weight.T), None, None, None


def multiply_with_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A half-precision `weight` is upcast inside the kernel. This operator silently drops gradients."""
    multiply = torch.ops.mkldnn._linear_pointwise
    if weight.dtype == x.dtype:
        return multiply(x, weight, bias, "none", [], "")
    try:
        output = multiply(x, weight, None, "none", [], "")
    except RuntimeError:  # oneDNN has mixed-type kernels only for some shapes, strides and processors
        output = _multiply_in_blocks(x, weight)
    return output if bias is None else output.add_(bias)


def _multiply_in_blocks(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Computes in `dtype`, by default that of `x`. `weight` is cast a block of rows at a time, so the copy is small."""
    block_size = _FLOAT64_BLOCK_ROWS if dtype else max(1, (2**20 if x.is_cpu else 2**26) // weight.shape[1])
    if dtype is None and block_size >= len(weight):
        return F.linear(x, weight.to(x.dtype))
    inputs, output = x.to(dtype or x.dtype), x.new_empty(*x.shape[:-1], len(weight))
    for block, output_block in zip(weight.split(block_size), output.split(block_size, -1), strict=True):
        output_block.copy_(F.linear(inputs, block.to(inputs.dtype)))
    return output


def store_for_onednn(blocks: nn.Module) -> None:
    """Store each projection's weight densely, in the order that oneDNN is fastest on. Shapes and values stay.

    The AVX-512 kernel reads an input-major matrix in place, unless its rows are a whole number of pages apart and so
    collide in the cache.
    """
    for name, module in blocks.named_modules():
        is_unused = ".qkv." in name  # TransformerLens runs the parts of this projection
        if isinstance(module, nn.Linear | Conv1D) and module.weight.is_cpu and not is_unused:
            is_transposed = isinstance(module, Conv1D)
            is_input_major = _HAS_AVX512 and module.weight.shape[is_transposed] % 1024 != 0
            data = module.weight.data
            module.weight.data = data.contiguous() if is_input_major == is_transposed else data.T.contiguous().T


def measure_matmul_seconds(kernel: Kernel, x: Tensor, weight: Tensor, *, repeat_count: int = 5) -> float:
    """Return the shortest of `repeat_count` timings."""
    times = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        Matmul(kernel)(x, weight)[0, 0].item()
        times.append(time.perf_counter() - start)
    return min(times)
