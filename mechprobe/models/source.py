"""A transformers model that the user hands in. mechprobe runs a copy of its module tree on the same weights."""

import copy
import re
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from mechprobe.engine import get_user_hooks
from mechprobe.errors import MechprobeError


def copy_module_tree(model: Any) -> Any:
    """Return a copy that shares the memory of the weights and the user's hooks. A bridge replaces its modules."""
    shared: dict[int, Any] = {id(weight): nn.Parameter(weight.detach()) for weight in model.parameters()}
    for module in model.modules():
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        tensors = [value for value in tree_leaves(vars(module)) if torch.is_tensor(value)]
        shared |= {id(value): value for value in hooks + tensors if id(value) not in shared}
    return copy.deepcopy(model, shared)


class SourceMonitor:
    """Detects changes to the user's model that would not reach the copy."""

    def __init__(self, source: nn.Module, copied_modules: list[nn.Module]) -> None:
        self._source = weakref.ref(source)
        weights = (weight for module in copied_modules for weight in module._parameters.values() if weight is not None)
        self._shared_pointers = {weight.data_ptr() for weight in weights}
        self._fingerprints = dict(self._compute_fingerprints(source, ""))

    def require_unchanged(self) -> None:
        if (source := self._source()) is None:
            return
        current = dict(self._compute_fingerprints(source, ""))
        if current != self._fingerprints:
            names = [name for name in current | self._fingerprints if current.get(name) != self._fingerprints.get(name)]
            raise MechprobeError(
                f"The hooks, weights or code of {names[0] or 'the root module'} changed after mp.load copied the "
                "module tree, so the change would not act. Call mp.load on the model again."
            )

    def _compute_fingerprints(self, module: Any, name: str) -> Iterator[tuple[str, Any]]:
        """Adapters count as they stood on loading, so this looks through peft's wrappers."""
        if is_adapted := type(module).__module__.startswith("peft."):
            while inner := module._modules.get("base_layer") or module._modules.get("original_module"):
                module = inner
        # An in-place write reaches the copy if the memory is shared, and not if the weight was upcast or merged.
        weights = {
            key: (
                pointer := weight.data_ptr(),
                is_adapted or pointer in self._shared_pointers or weight.is_inference() or weight._version,
            )
            for key, weight in module._parameters.items()
            if weight is not None
        }
        numbers = {key: value for key, value in vars(module).items() if type(value) in (int, float)}
        buffers = {key: buffer.data_ptr() for key, buffer in module._buffers.items() if buffer is not None}
        if re.search("dynamic|longrope", str(vars(module).get("rope_type"))):  # which a forward pass updates
            numbers, buffers = {}, {}
        yield name, (id(module), type(module), numbers, buffers, list(map(id, get_user_hooks(module))), weights)
        for child_name, child in module._modules.items():
            if child is not None:
                yield from self._compute_fingerprints(child, f"{name}.{child_name}".lstrip("."))
