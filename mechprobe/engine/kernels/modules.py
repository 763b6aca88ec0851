"""Faster `forward` functions for transformers' modules. Each computes the same function as the one that it replaces.

Many architectures repeat Llama's norm, rotary embedding or MLP under names of their own, so these are recognised by
their bytecode.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import NewGELUActivation, SiLUActivation
from transformers.models.llama import modeling_llama
from transformers.pytorch_utils import Conv1D

from mechprobe.engine.kernels.matmul import Matmul
from mechprobe.engine.kernels.precision import get_stored_weight

type Forward = Callable[..., Any]

ROTARY_FUNCTIONS = ("apply_rotary_pos_emb", "rotate_half")
_MAX_ROTATION_MATRICES = 128
_active_matmul: ContextVar[Matmul] = ContextVar("matmul")


def _get_bytecode(function: Any) -> Any:
    """Return None unless transformers defines `function`. Docstrings are ignored."""
    code = getattr(function, "__code__", None)
    if code is None or not function.__globals__.get("__name__", "").startswith("transformers."):
        return None
    constants = tuple(value for value in code.co_consts if value is None or value is not function.__doc__)
    return code.co_code, code.co_names, constants, function.__defaults__


_LLAMA_MLP, _LLAMA_NORM = (_get_bytecode(cls.forward) for cls in (modeling_llama.LlamaMLP, modeling_llama.LlamaRMSNorm))
_LLAMA_ROTARY = [_get_bytecode(getattr(modeling_llama, name)) for name in ROTARY_FUNCTIONS]


@contextmanager
def use_matmul(matmul: Matmul) -> Iterator[None]:
    """Select the routine that this module's `forward` functions call."""
    token = _active_matmul.set(matmul)
    try:
        yield
    finally:
        _active_matmul.reset(token)


def find_matmul_forward(module: nn.Module) -> Forward | None:
    """Return a `forward` that uses the active matmul on the stored weights, if `module` is a projection or experts."""
    forward = type(module).forward
    if forward is nn.Linear.forward or forward is Conv1D.forward:
        return partial(_project, module, forward is Conv1D.forward)
    # transformers' `use_experts_implementation` sets this attribute, and guarantees the layout of the weights.
    if "is_concatenated" in vars(module) and _get_bytecode(forward):
        return partial(_apply_experts, module)
    return None


def find_fused_forward(module: Any, *, may_fuse_mlp: bool) -> Forward | None:
    """Return a `forward` with fewer operations, if there is one. A fused MLP does not call its submodules."""
    forward = type(module).forward
    if (bytecode := _get_bytecode(forward)) is None:
        return None
    if bytecode == _LLAMA_NORM:
        return partial(_normalize, module)
    if bytecode == _LLAMA_MLP and may_fuse_mlp and isinstance(module.act_fn, nn.SiLU | SiLUActivation):
        projections = module.gate_proj, module.up_proj, module.down_proj
        is_linear = all(type(projection).forward is nn.Linear.forward for projection in projections)
        return partial(_apply_gated_mlp, *projections) if is_linear else None
    if type(module) is NewGELUActivation:
        return partial(F.gelu, approximate="tanh")
    namespace = forward.__globals__
    if ROTARY_FUNCTIONS[0] in forward.__code__.co_names and None not in _LLAMA_ROTARY:  # noqa: SIM102
        if [_get_bytecode(namespace.get(name)) for name in ROTARY_FUNCTIONS] == _LLAMA_ROTARY:
            namespace = namespace | {ROTARY_FUNCTIONS[0]: _rotate_queries_and_keys}
            function = FunctionType(forward.__code__, namespace, None, forward.__defaults__, forward.__closure__)
            function.__kwdefaults__ = forward.__kwdefaults__
            return MethodType(function, module)
    return None


def _project(module: Any, is_transposed: bool, x: Tensor) -> Tensor:
    weight = get_stored_weight(module, "weight")
    return _active_matmul.get()(x, weight.T if is_transposed else weight, module.bias)


def _apply_gated_mlp(gate: Any, up: Any, down: Any, x: Tensor) -> Tensor:
    """On oneDNN, the product runs inside a matmul. The SiLU does not, since on AVX2 that is slower."""
    matmul = _active_matmul.get()
    gate_weight, up_weight = get_stored_weight(gate, "weight"), get_stored_weight(up, "weight")
    can_fuse = all(weight.dtype == x.dtype and matmul.uses_onednn(x, weight) for weight in (gate_weight, up_weight))
    if torch.is_grad_enabled() or not can_fuse:
        return _project(down, False, F.silu(matmul(x, gate_weight, gate.bias)) * matmul(x, up_weight, up.bias))
    gated = F.silu(matmul(x, gate_weight, gate.bias), inplace=True)
    return _project(down, False, torch.ops.mkldnn._linear_pointwise.binary(x, gated, up_weight, up.bias, "mul"))


def _apply_experts(experts: Any, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Only the experts that some token selects are read. `x` is [token, d_model], and the others [token, top_k]."""
    matmul = _active_matmul.get()

    def apply_projection(name: str, expert: int, rows: Tensor) -> Tensor:
        weight = get_stored_weight(experts, name)[expert]
        bias = get_stored_weight(experts, f"{name}_bias")[expert].to(rows.dtype) if experts.has_bias else None
        return matmul(rows, weight.T if experts.is_transposed else weight, bias)

    expert_indices, order = top_k_index.flatten().sort(stable=True)
    used_experts, row_counts = torch.stack(expert_indices.unique_consecutive(return_counts=True)).tolist()
    outputs = []
    for expert, rows in zip(used_experts, x[order // top_k_index.shape[1]].split(row_counts), strict=True):
        hidden = apply_projection("gate_up_proj" if experts.has_gate else "up_proj", expert, rows)
        hidden = experts._apply_gate(hidden) if experts.has_gate else experts.act_fn(hidden)
        outputs.append(apply_projection("down_proj", expert, hidden))
    output = torch.cat(outputs)
    output = experts.post_expert_norm(output) if experts.has_post_expert_norm else output
    return (output[order.argsort()].unflatten(0, top_k_index.shape) * top_k_weights[..., None]).sum(1).to(x.dtype)


def _normalize(norm: Any, hidden_states: Tensor) -> Tensor:
    return F.rms_norm(hidden_states, hidden_states.shape[-1:], norm.weight, norm.variance_epsilon)


def _rotate_queries_and_keys(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
    """A short pass on a GPU is bound by its launches, so there each token's rotation is one matrix."""
    if q.is_cpu or unsqueeze_dim != 1 or cos.shape[1] > _MAX_ROTATION_MATRICES or cos.dtype != q.dtype:
        return tuple(_rotate(x, cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)) for x in (q, k))
    matmul = _active_matmul.get()
    if matmul.last_rotation is None or matmul.last_rotation[0] is not cos:
        identity = torch.eye(cos.shape[-1], dtype=cos.dtype, device=cos.device)
        matmul.last_rotation = cos, _rotate(identity, cos[0, :, None], sin[0, :, None])  # [pos, d, d]
    return tuple(torch.bmm(x[0].transpose(0, 1), matmul.last_rotation[1]).transpose(0, 1)[None] for x in (q, k))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    output, half = x * cos, x.shape[-1] // 2
    output[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-1)
    output[..., half:].addcmul_(x[..., :half], sin[..., half:])
    return output
