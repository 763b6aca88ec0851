"""Arithmetic in one floating-point type on weights that are stored in another."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from mechprobe.engine.bridge.protocol import HookedModel


class _Cast(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, weight: Tensor) -> Tensor:
        return weight.to(self.dtype)


def get_stored_weight(module: nn.Module, name: str) -> Tensor:
    """Return a parameter without the cast that `cast_weights` put before it."""
    if (weight := module._parameters.get(name)) is not None:
        return weight
    parametrizations = module._modules.get("parametrizations")
    steps: Any = parametrizations and parametrizations._modules.get(name)
    is_only_cast = steps is not None and len(steps) == 1 and isinstance(steps._modules["0"], _Cast)
    return steps.original if is_only_cast else getattr(module, name)


@contextmanager
def use_exact_arithmetic(modules: Sequence[nn.Module], device: torch.device) -> Iterator[None]:
    """Suspend dropout, autocast, TF32 and third-party kernels."""
    with ExitStack() as undo:
        for context in (use_full_float32(), use_reference_kernels(modules), _disable_cudnn_attention()):
            undo.enter_context(context)
        undo.enter_context(torch.autocast(device.type, enabled=False))
        for module in (module for module in modules if module.training):
            undo.callback(vars(module).update, training=True)
            vars(module)["training"] = False
        yield


@contextmanager
def use_full_float32() -> Iterator[None]:
    """Keep float32 matmuls and convolutions from rounding to TF32 or bfloat16, which cuDNN does by default.

    torch reports an inherited setting like an explicit one. So parents are set before their children, and a child that
    then inherits "ieee" is not written to.
    """
    backends: Any = torch.backends
    children = [getattr(backends.cudnn, name) for name in ("conv", "rnn")]
    children += [backends.cuda.matmul, *(getattr(backends.mkldnn, name) for name in ("matmul", "conv", "rnn"))]
    legacy_precision = "highest"
    with suppress(RuntimeError):  # torch has no overall value once backends were set one by one
        legacy_precision = torch.get_float32_matmul_precision()
    with ExitStack() as undo:
        for backend in (backends.cuda.matmul, backends.mkldnn.matmul) if legacy_precision != "highest" else ():
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)  # the legacy setter writes both
        for backend in (backends, backends.cudnn, *children):
            if backend.fp32_precision != "ieee":
                undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        if legacy_precision != "highest":
            undo.callback(torch.set_float32_matmul_precision, legacy_precision)
            torch.set_float32_matmul_precision("highest")
        yield


@contextmanager
def _disable_cudnn_attention() -> Iterator[None]:
    """In bfloat16, torch prefers cuDNN's attention, which builds a plan for every new shape."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@contextmanager
def use_reference_kernels(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Make transformers run its own PyTorch code for state-space layers.

    It prefers fla, mamba_ssm and causal_conv1d where they are installed, also on a CPU, which they do not support.
    """
    with ExitStack() as undo:
        for module_name in {cls.__module__ for cls in set(map(type, modules))}:
            for cell, value in _find_kernel_overrides(module_name):
                undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
                cell.cell_contents = value
        yield


@cache
def _find_kernel_overrides(module_name: str) -> list[tuple[CellType, Any]]:
    """Return the closure cells of `use_kernel_func_from_hub_with_fallback`, with values that select the fallback."""
    overrides: list[tuple[CellType, Any]] = []
    for function in vars(sys.modules[module_name]).values() if module_name.startswith("transformers.") else ():
        if isinstance(function, FunctionType) and "is_new_implementation" in function.__code__.co_freevars:
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            fallback = cells["torch_function"].cell_contents
            parameters = tuple(inspect.signature(fallback).parameters)
            overrides += [(cells["implementation"], fallback), (cells["applicable_params"], parameters)]
    return overrides


def cast_weights(hooked: HookedModel, modules: Iterable[Any], dtype: torch.dtype) -> ExitStack:
    """Make `modules` compute in `dtype` until the returned stack is closed. Upcasting is exact.

    A matrix stays as it is stored, behind a cast that the engine's kernels bypass. Vectors are cast at once, and so are
    the embeddings, whose type TransformerLens gives to the residual stream.
    """
    embeddings = filter(None, (getattr(hooked, name, None) for name in ("embed", "pos_embed")))
    embedding_ids = {id(weight) for embedding in embeddings for weight in embedding.parameters()}
    with ExitStack() as undo:
        head = getattr(hooked.unembed, "original_component", hooked.unembed)
        if id(weight := head._parameters.get("weight")) in embedding_ids and weight.dtype != dtype:
            undo.callback(head._parameters.update, weight=weight)  # a tied unembedding keeps the stored tensor
            head._parameters["weight"] = nn.Parameter(weight.detach(), weight.requires_grad)
        for module in modules:
            if type(module) is _Cast:
                undo.callback(setattr, module, "dtype", module.dtype)
                vars(module)["dtype"] = dtype
            elif (module._parameters or module._buffers) and not isinstance(module, parametrize.ParametrizationList):
                _cast_own_tensors(module, dtype, embedding_ids, undo)
        return undo.pop_all()


def _cast_own_tensors(module: Any, dtype: torch.dtype, embedding_ids: set[int], undo: ExitStack) -> None:
    for name, weight in list(module._parameters.items()):
        if weight is None or weight.dtype == dtype or not weight.is_floating_point():
            continue
        if weight.ndim > 1 and id(weight) not in embedding_ids:
            undo.callback(_remove_casts, module, dict(module._parameters))
            parametrize.register_parametrization(module, name, _Cast(dtype), unsafe=True)
        else:
            undo.callback(setattr, weight, "data", weight.data)
            weight.data = weight.data.to(dtype)
    for name, buffer in module._buffers.items():
        # Rotary frequencies and the like stay in float32; only a bias must match the matmul that it is added to.
        expected_dtype = dtype if name == "bias" else torch.float32
        if buffer is not None and buffer.is_floating_point() and buffer.dtype not in (expected_dtype, torch.float64):
            undo.callback(module._buffers.__setitem__, name, buffer)
            module._buffers[name] = buffer.to(expected_dtype)


def _remove_casts(module: Any, parameters: dict[str, Any]) -> None:
    for name in [name for name in parameters if parametrize.is_parametrized(module, name)]:
        parametrize.remove_parametrizations(module, name, leave_parametrized=False)
    module._parameters.clear()  # so that their original order is restored
    module._parameters.update(parameters)
