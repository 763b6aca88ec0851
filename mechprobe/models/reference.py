"""A model's output from transformers alone, which whatever mechprobe builds from it must reproduce.

On an accelerator, the first and the last block must in turn give what they give on the CPU.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from mechprobe.engine import CPU, use_full_float32, use_reference_kernels
from mechprobe.errors import DeviceError, MechprobeError

_HALF = (torch.bfloat16, torch.float16)
_SHARED = 4  # tokens that the two sequences have in common
_DEVICE_TOLERANCE = 1e-4  # in a block's output, as a share of its norm


class _Upcast(TorchFunctionMode):
    """Every operation sees half-precision tensors in float32. This shares nothing with `precision.cast_weights`."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda x: x.float() if x.dtype in _HALF else x, (args, kwargs or {}))
        return function(*args, **kwargs)


@dataclass(frozen=True)
class Reference:
    name: str
    tokens: Tensor
    log_probs: Tensor

    @classmethod
    def of(cls, name: str, model: Any) -> Reference:
        d_vocab = model.config.get_text_config().vocab_size
        tokens = torch.randint(d_vocab, (2, 2 * _SHARED), generator=torch.Generator().manual_seed(0), device=CPU)
        tokens[1, :_SHARED] = tokens[0, :_SHARED]
        tokens = tokens.to(model.device)
        with (
            torch.no_grad(),
            use_full_float32(),
            use_reference_kernels(model.modules()),
            torch.autocast(tokens.device.type, enabled=False),
        ):
            with _recording(_blocks_to_check(model)) as calls, _Upcast():
                log_probs = model(input_ids=tokens, use_cache=False).logits.log_softmax(-1)
            for call in calls:
                _require_as_on_cpu(name, call)
        if log_probs.isnan().any():
            raise MechprobeError(f"{name} gives NaN in float32, so its weights are damaged. Download or save it again.")
        if not torch.allclose(log_probs[0, :_SHARED], log_probs[1, :_SHARED], atol=1e-2):
            raise MechprobeError(f"{name} is not a causal language model: later tokens change its earlier outputs.")
        return cls(name, tokens, log_probs)

    def require_same(self, logits: Tensor) -> float:
        """Return the largest difference in log-probability."""
        found = logits.log_softmax(-1).to(self.log_probs.device)
        error = float((self.log_probs - found).abs().nan_to_num().max())
        if not torch.allclose(self.log_probs, found, atol=1e-3):
            raise MechprobeError(
                f"TransformerLens does not reproduce {self.name}: its log-probabilities differ from those of "
                f"transformers by {error:.2g}. If you changed its modules, subclass or hook them instead of setting "
                "their attributes. Otherwise try a newer TransformerLens."
            )
        return error


class _Call(NamedTuple):
    block: nn.Module
    args: Any
    kwargs: Any
    output: Any


def _blocks_to_check(model: Any) -> list[nn.Module]:
    n_layers = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = (
        module
        for module in model.get_decoder().modules()
        if isinstance(module, nn.ModuleList) and len(module) == n_layers
    )
    ends = dict.fromkeys(block for blocks in lists for block in (blocks[0], blocks[-1]))
    return [block for block in ends if not {w.device.type for w in block.parameters()} & {"cpu", "meta"}]


@contextmanager
def _recording(blocks: list[nn.Module]) -> Iterator[list[_Call]]:
    calls: list[_Call] = []
    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(lambda *call: calls.append(_Call(*call)), with_kwargs=True))
        yield calls


def _require_as_on_cpu(name: str, call: _Call) -> None:
    with _Upcast():
        args, kwargs = tree_map_only(Tensor, Tensor.cpu, (call.args, call.kwargs))
        expected = _copy_on_cpu(call.block)(*args, **kwargs)
    found, expected = (x[0] if isinstance(x, tuple | list) else x for x in (call.output, expected))
    error = float((found.cpu() - expected).norm() / expected.norm())
    if expected.isfinite().all() and not error <= _DEVICE_TOLERANCE:
        raise DeviceError(f"On {found.device}, a block of {name} differs from the CPU's by {error:.2g} of its size.")


def _copy_on_cpu(module: nn.Module) -> nn.Module:
    """Without what accelerate adds to send its inputs to a GPU."""
    clone = copy.copy(module)
    attributes = clone.__dict__
    if attributes.pop("_hf_hook", None) is not None:
        del attributes["forward"]
    for kind in ("_parameters", "_buffers"):
        attributes[kind] = tree_map_only(Tensor, Tensor.cpu, attributes[kind])
    attributes["_modules"] = {
        key: None if child is None else _copy_on_cpu(child) for key, child in module._modules.items()
    }
    return clone
