"""What a device can do, and moving data to and from one. The host waits for an accelerator only in `download`."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")


def select_device() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


def list_devices(device: torch.device) -> list[torch.device]:
    """Return every device of that type in this machine."""
    if device.type == "cpu":
        return [device]
    return [torch.device(device.type, index) for index in range(torch.get_device_module(device).device_count())]


@cache
def has_float64(device: torch.device) -> bool:
    return _is_supported(lambda: torch.ones(1, dtype=torch.float64, device=device))


@cache
def has_bfloat16_matmul(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 matrices into a float32 result, and can add to one in place."""

    def multiply_squares() -> Tensor:
        square = torch.ones(8, 8, dtype=torch.bfloat16, device=device)
        total = torch.mm(square, square.T, out_dtype=torch.float32)
        return torch.addmm(total, square, square.T, out_dtype=torch.float32, out=total)

    return _is_supported(multiply_squares)


def _is_supported(operation: Callable[[], Tensor]) -> bool:
    try:
        operation()
    except (RuntimeError, TypeError):
        return False
    return True


def to_cpu(values: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Return a tensor, an array or a list as a CPU tensor, whatever torch's default device is."""
    return torch.as_tensor(values, device=CPU).to(dtype)


def upload(values: Any, device: torch.device) -> Tensor:
    """Return an array or a tensor on `device`, without waiting for the work that is queued there."""
    tensor = values if isinstance(values, Tensor) else to_cpu(values)
    if tensor.device.type != "cpu" or device.type in ("cpu", "mps"):  # MPS would read the source after it is freed
        return tensor.to(device)
    return (tensor.contiguous().pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def select_rows(x: Tensor, rows: Any) -> Tensor:
    """Return `x[rows]` for indices on the host, without the synchronisation that torch's own copy makes."""
    return x[upload(rows, x.device)]


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return `tensors` on the CPU, with one synchronisation for each device and type among them."""
    results = list(tensors)
    groups = dict[tuple[torch.device, torch.dtype], list[int]]()
    for index, tensor in enumerate(tensors):
        if tensor.device != CPU:
            groups.setdefault((tensor.device, tensor.dtype), []).append(index)
    for indices in groups.values():
        concatenated = torch.cat([tensors[index].flatten() for index in indices]).cpu()
        for index, part in zip(indices, concatenated.split([tensors[index].numel() for index in indices]), strict=True):
            results[index] = part.view(tensors[index].shape)
    return results
