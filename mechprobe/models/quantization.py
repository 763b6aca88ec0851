"""Checks that transformers will apply a quantised checkpoint's scales correctly."""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from mechprobe.errors import MechprobeError

DEQUANTIZED_METHODS = ("fp8", "mxfp4")  # those whose scales transformers applies on loading


class TensorHeader(NamedTuple):
    dtype: str  # as safetensors names it
    shape: list[int]


def require_usable_scales(name: str, headers: Mapping[str, TensorHeader], config: Mapping[str, Any] | None) -> None:
    """Raise if a quantised weight in `headers` would be loaded without its scales, or with misaligned ones."""
    for key, (dtype, shape) in headers.items():
        if len(shape) < 2 or not dtype.startswith(("F8", "F6", "F4", "I8")) or "scale" in key.rpartition(".")[2]:
            continue
        if not config:
            raise MechprobeError(
                f"{name} has quantised weights ({dtype}), and its config does not say how to scale them. Load the "
                "unquantised model."
            )
        module = key.rpartition(".")[0]
        scale_keys = (f"{key}_scale_inv", f"{module}.scale", f"{module}.qscale_weight")
        if (scales := next((headers[other] for other in scale_keys if other in headers), None)) is None:
            raise MechprobeError(
                f"{name} has the quantised weight {key} but no {key}_scale_inv, so transformers would load it without "
                "its scales. Load the unquantised model."
            )
        if prod(scales.shape) > 1 and not _is_whole_grid(shape, scales.shape, config.get("weight_block_size")):
            raise MechprobeError(
                f"In {name}, {key} has shape {tuple(shape)}, which is not a whole number of scale blocks of "
                f"{config.get('weight_block_size')}. transformers would misalign the scales. Load the unquantised "
                "model."
            )


def _is_whole_grid(shape: list[int], scale_shape: list[int], block_shape: list[int] | None) -> bool:
    """transformers divides each side evenly among its scales, which is wrong if the last block is partial."""
    if len(scale_shape) < 2:
        return False
    sides = zip(shape[-2:], scale_shape[-2:], block_shape or [1, 1], strict=True)
    return all(count == 1 or size == count * block_size for size, count, block_size in sides)
