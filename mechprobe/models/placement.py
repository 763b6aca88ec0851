"""Where a checkpoint's weights go and in which type, and how much memory they take there."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from accelerate import infer_auto_device_map

from mechprobe.engine import (
    GIB,
    SELF_TEST_TOKENS,
    ModelShape,
    Precision,
    get_free_bytes,
    has_bfloat16_matmul,
    list_devices,
    select_device,
)
from mechprobe.errors import MechprobeError, TooLargeError
from mechprobe.models.checkpoint import Checkpoint, explained

Weights = Literal["auto", "float32", "half"]
DeviceMap = str | Mapping[str, str | int] | None

_HEADROOM = 1.3  # float32 weights are used only if this many times their size is free
_MAX_FLOAT32_BYTES = 8 * GIB  # larger float32 weights would double the memory for little speed
_BUDGET_STEP_COUNT = 100  # of each GPU's free memory, from the least that could hold the weights up to all of it


@dataclass(frozen=True)
class Footprint:
    """With `half`, matrices stay as they are stored, except the embedding and those that an adapter changes."""

    checkpoint: Checkpoint
    half: bool
    keeps_base: bool = False  # whether the weights as loaded stay beside the merged ones, for other adapters

    @property
    def dtype(self) -> torch.dtype:
        return self.checkpoint.stored_dtype if self.half else torch.float32

    @property
    def shape(self) -> ModelShape:
        return ModelShape.from_config(self.checkpoint.config.get_text_config())

    @property
    def weight_bytes(self) -> int:
        sizes = {
            name: 4 if held_as == torch.float32 else 4 + self.dtype.itemsize
            for name, held_as in self.upcast_weights.items()
        }
        weights = self.checkpoint.skeleton.named_parameters()
        return sum(weight.numel() * sizes.get(name, self.dtype.itemsize) for name, weight in weights)

    def loading_bytes(self, device: torch.device) -> int:
        """The peak while loading. The plain path upcasts one whole weight at a time; then kernels are tested."""
        largest_size = max(weight.numel() for weight in self.checkpoint.skeleton.parameters())
        upcast_bytes = 4 * largest_size * (self.dtype != torch.float32)
        read_bytes = self.shape.estimate_read_bytes(device, SELF_TEST_TOKENS, SELF_TEST_TOKENS)
        return self.weight_bytes + max(upcast_bytes, read_bytes)

    @property
    def upcast_weights(self) -> dict[str, torch.dtype]:
        """The weights that end up in float32 in any case. Float64 stands for one that is also held as loaded."""
        skeleton, adapter = self.checkpoint.skeleton, self.checkpoint.adapter
        with explained(self.checkpoint.name):
            changed = adapter.find_changed_modules(skeleton) if adapter else set()
        weights = list(skeleton.named_parameters())
        merged = {name for name, _ in weights if name.rpartition(".")[0] in changed}
        embedding, unembedding = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
        embedding_names = {name for name, weight in weights if weight is embedding.weight}
        upcast = embedding_names | merged | {name for name, weight in weights if weight.ndim < 2}
        duplicated = set[str]()
        if self.keeps_base:
            duplicated = merged if self.dtype == torch.float32 else upcast
        elif self.dtype != torch.float32 and unembedding is not None and unembedding.weight is embedding.weight:
            duplicated = embedding_names - merged
        return dict.fromkeys(upcast, torch.float32) | dict.fromkeys(duplicated, torch.float64)


@dataclass(frozen=True)
class Placement:
    device: torch.device
    device_map: DeviceMap
    footprint: Footprint


def keeps_half(checkpoint: Checkpoint, free_bytes: int, device: torch.device) -> bool:
    """Return what `weights="auto"` decides. Tensor cores multiply by a bfloat16 weight as it is stored."""
    if checkpoint.stored_dtype == torch.bfloat16 and has_bfloat16_matmul(device):
        return True
    float32_bytes = Footprint(checkpoint, half=False).weight_bytes
    return checkpoint.stored_dtype != torch.float32 and float32_bytes > min(free_bytes / _HEADROOM, _MAX_FLOAT32_BYTES)


def place(
    checkpoint: Checkpoint,
    device: str | torch.device | None,
    device_map: DeviceMap,
    precision: Precision,
    weights: Weights,
    *,
    keeps_base: bool = False,
) -> Placement:
    """Raises if the model does not fit. A map of the user's own is taken as it is."""
    home = _resolve_device(device or select_device())
    devices = list_devices(home) if device_map is not None else [home]
    free = sum(map(get_free_bytes, devices))
    half = weights == "half" or (weights == "auto" and (precision == "bfloat16" or keeps_half(checkpoint, free, home)))
    footprint = Footprint(checkpoint, half, keeps_base)
    if isinstance(device_map, Mapping):
        return Placement(home, device_map, footprint)
    if device_map not in (None, "auto", "balanced", "balanced_low_0", "sequential"):
        raise MechprobeError(f"device_map is 'auto', or a dict from modules to devices, not {device_map!r}.")
    if len(devices) == 1 and footprint.loading_bytes(home) <= free:
        return Placement(home, None, footprint)
    if len(devices) > 1 and (spread := _build_device_map(footprint, devices)):
        return Placement(home, spread, footprint)
    if weights == "auto" and not half and checkpoint.stored_dtype != torch.float32:
        return place(checkpoint, device, device_map, precision, "half", keeps_base=keeps_base)
    need = footprint.loading_bytes(home)
    where = f"{home} has" if len(devices) == 1 else f"the {len(devices)} GPUs have"
    raise TooLargeError(
        f"{checkpoint.name} needs {need / GIB:.1f} GiB, and {where} {free / GIB:.1f} GiB free. "
        f"Free some memory, {_describe_remedy(footprint, home, devices)}or take a smaller model."
    )


def _describe_remedy(footprint: Footprint, home: torch.device, devices: list[torch.device]) -> str:
    """The least change after which the model fits, if there is one."""
    smallest = replace(footprint, half=True)
    all_devices = list_devices(home)
    halving = "set weights to 'half'" if smallest.dtype != footprint.dtype else ""
    if halving and len(devices) == 1 and smallest.loading_bytes(home) <= get_free_bytes(home):
        return f"{halving}, "
    if len(all_devices) > 1 and _build_device_map(smallest, all_devices):
        spreading = "spread it over the GPUs with device_map 'auto'" if len(devices) == 1 else ""
        return f"{' and '.join(filter(None, [halving, spreading]))}, "
    return ""


def _build_device_map(footprint: Footprint, devices: list[torch.device]) -> dict[str, str] | None:
    """Whole blocks on the GPUs, as evenly as they fit, and none on the CPU. Each keeps memory for a pass."""
    skeleton = footprint.checkpoint.skeleton
    reserve = footprint.loading_bytes(devices[0]) - footprint.weight_bytes
    budgets = [max(0, get_free_bytes(device) - reserve) for device in devices]
    if footprint.weight_bytes > sum(budgets):
        return None
    for share in np.geomspace(footprint.weight_bytes / sum(budgets), 1, _BUDGET_STEP_COUNT):
        found = infer_auto_device_map(
            skeleton,
            max_memory={index: int(budget * share) for index, budget in enumerate(budgets)},
            no_split_module_classes=list(skeleton._no_split_modules or ()),
            dtype=footprint.dtype,
            special_dtypes=footprint.upcast_weights,
        )
        if all(isinstance(index, int) for index in found.values()):
            return {name: str(devices[index]) for name, index in found.items()}
    return None


def _resolve_device(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError):
        raise MechprobeError(f"The device {str(device)!r} is not available here. Try {select_device()!r}.") from None
