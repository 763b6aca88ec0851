"""A pretend accelerator, `sim`, with real numbers and CUDA's device rules. Needs only a CPU build of torch.

    import simdevice
    model = mp.load(folder, device="sim")          # or device_map={...: "sim:0", ...: "sim:1"}

It is torch's Python PrivateUse1 backend. Tensors are plain `torch.Tensor`s on the device `sim:N` whose bytes
are in host memory (DLPack relabels the pointer), so `.data =`, parametrize, accelerate and autograd work, and
`.numpy()` fails as it does on a GPU. Each operator checks its devices and then runs the CPU kernel, so no real
kernel is tested. Registration cannot be undone: use a process of its own. It uses private APIs of torch 2.13 and 2.14.
"""

import ctypes
import sys
import weakref
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils import backend_registration as registration
from torch.utils._pytree import tree_leaves, tree_map

NAME, CPU = "sim", torch.device("cpu")
aten = torch.ops.aten


class state:
    cards = 2
    fault = None  # a function of an operator's name and result, to make the card compute wrongly
    float64 = True  # False refuses float64, as MPS does
    capacity = None  # bytes on each card; beyond it, torch.OutOfMemoryError
    live, peak = Counter(), Counter()  # bytes by card
    tally = None


class _Module(registration._DummyBackendModule):
    def device_count(self):
        return state.cards

    def mem_get_info(self, device):
        total = state.capacity or 2**36
        return total - state.live[device.index or 0], total

    def memory_reserved(self, device):
        return 0

    memory_allocated = memory_reserved  # there is no caching allocator, so the two never differ

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


registration._setup_privateuseone_for_python_backend(NAME, _Module())
# The autograd engine has no queue for a second Python card, and leaving inference mode turns its threads on again.
torch.autograd.grad = torch.autograd.set_multithreading_enabled(False)(torch.autograd.grad)
_deepcopy = torch.Tensor.__deepcopy__  # which allocates a bare storage, and this backend has no allocator
torch.Tensor.__deepcopy__ = lambda x, memo: x.clone() if x.device.type == NAME else _deepcopy(x, memo)
torch.accelerator.empty_cache = lambda: None  # accelerate calls it, and there is no caching allocator

_pointer = ctypes.pythonapi.PyCapsule_GetPointer
_pointer.restype, _pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _to_sim(x, device):
    if x.dtype == torch.float64 and not state.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")
    card, storage = device.index or 0, x.untyped_storage()
    size = storage.nbytes()
    if state.capacity is not None and state.live[card] + size > state.capacity:
        raise torch.OutOfMemoryError(f"sim out of memory. Tried to allocate {size} bytes.")
    state.live[card] += size
    state.peak[card] = max(state.peak[card], state.live[card])
    weakref.finalize(storage, state.live.subtract, {card: size})
    capsule = torch._C._to_dlpack(torch.empty(0, dtype=x.dtype).set_(storage))
    where = (ctypes.c_int32 * 2).from_address(_pointer(capsule, b"dltensor") + 8)
    where[0], where[1] = 12, card  # kDLExtDev is PrivateUse1
    return aten.as_strided.default.redispatch(
        _CPU_KEY, torch._C._from_dlpack(capsule), x.shape, x.stride(), x.storage_offset()
    )


def _on_sim(x):
    return isinstance(x, torch.Tensor) and x.device.type == NAME


def _to_host(x):
    if isinstance(x, torch.device) and x.type == NAME:
        return CPU
    if not _on_sim(x):
        return x
    own = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), CPU, own.nbytes())
    return torch.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())


_INDEXED = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put"}
_READS_BACK = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "unique_consecutive", "bincount"}
_NO_KERNEL = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}


def _note(kind, name):
    if state.tally is not None:
        state.tally[kind][name] += 1
        if kind == "syncs":
            frame = sys._getframe()
            while frame and "/mechprobe/" not in frame.f_code.co_filename:
                frame = frame.f_back
            if frame:
                state.tally["lines"][f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"] += 1


def _run(op, *args, **kwargs):
    name = op._schema.name.partition("::")[2]
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    own = next((x.device for x in tensors if _on_sim(x)), None)
    target = kwargs.get("device") or own
    if kwargs.get("generator") is not None and kwargs["generator"].device.type != NAME:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    if name in ("copy_", "_to_copy"):  # a blocking copy to or from the host ends in cudaStreamSynchronize
        ends = (args[1].device, args[0].device) if name == "copy_" else (args[0].device, target)
        crossing = CPU in ends and not kwargs.get("non_blocking") and args[0].numel()
        _note(*(("syncs", "to host" if ends[1] == CPU else "to device") if crossing else ("kernels", name)))
    else:
        checked = tensors
        if name in _INDEXED:  # CUDA takes CPU indices, and copies each over
            indices = [x for x in args[1] if x is not None]
            for index in indices:
                if index.device == CPU:
                    _note("syncs", "to device")
                elif index.device != args[0].device:
                    raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
                elif index.dtype == torch.bool:
                    _note("syncs", "nonzero")
            checked = [x for x in tensors if not any(x is index for index in indices)]
        written = args[0] if name.endswith("_") else kwargs.get("out")
        found = {x.device for x in checked if x.ndim or x.device != CPU or x is written}
        if len(found) > 1 and "device" not in kwargs:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {sorted(map(str, found))}")
        if name in _READS_BACK:
            _note("syncs", name)
        elif name not in _NO_KERNEL:
            _note("kernels", name)
    pairs = {}

    def host(x):
        y = _to_host(x)
        if isinstance(x, torch.Tensor):
            pairs[id(y)] = (x, y)
        return y

    def back(y):
        if not isinstance(y, torch.Tensor):
            return y
        return pairs[id(y)][0] if id(y) in pairs else _to_sim(y, target) if target.type == NAME else y

    result = _ON_HOST.get(op, op)(*tree_map(host, args), **tree_map(host, kwargs))
    return tree_map(back, state.fault(name, result) if state.fault else result)


# Operators that CUDA has and the CPU lacks, such as the matmul of bfloat16 into float32.
_ON_HOST = {
    aten.histc.default: lambda x, *args: torch.histc(x.float(), *args).to(x.dtype),
    aten.mm.dtype: lambda a, b, dtype: a.to(dtype) @ b.to(dtype),
    aten.addmm.dtype_out: lambda total, a, b, dtype, out: torch.addmm(total, a.to(dtype), b.to(dtype), out=out),
}


_library = torch.library.Library("aten", "IMPL")
_HOST_KEYS = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_has = torch._C._dispatch_has_kernel_for_dispatch_key
for _full in torch._C._dispatch_get_all_op_names():
    if not _full.startswith("aten::") or _has(_full, "CompositeImplicitAutograd"):
        continue
    _name, _, _overload = _full[6:].partition(".")
    _op = getattr(getattr(aten, _name), _overload or "default")
    _metadata = _op.is_view or torch.Tag.inplace_view in _op.tags or _name in ("_unsafe_view", "set_", "is_set_to")
    if _name in ("is_pinned", "_pin_memory", "_fused_sdp_choice") or "_overrideable" in _name:
        continue
    if not _metadata:
        if _op in _ON_HOST or any(_has(_full, key) for key in _HOST_KEYS):
            _library.impl(_op, lambda *a, _op=_op, **k: _run(_op, *a, **k), "PrivateUse1")
    elif _has(_full, "CPU"):  # these only change sizes and strides
        _library.impl(_op, lambda *a, _op=_op, **k: _op.redispatch(_CPU_KEY, *a, **k), "PrivateUse1")

# One fused kernel each, as on CUDA; these composite operators would otherwise fall back to their formulas.
for _op in (aten.scaled_dot_product_attention.default, aten.rms_norm.default):

    def _run_fused(*a, _op=_op, **k):
        needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tree_leaves(a) if torch.is_tensor(x))
        return _op.decompose(*a, **k) if needs_gradient else _run(_op, *a, **k)

    _library.impl(_op, _run_fused, "PrivateUse1")
    _library.impl(_op, _run_fused, "AutogradPrivateUse1")


@contextmanager
def counting():
    """Yields counters: `kernels` and `syncs` by operator, and syncs by mechprobe's `lines`."""
    state.tally = tally = {"kernels": Counter(), "syncs": Counter(), "lines": Counter()}
    try:
        yield tally
    finally:
        state.tally = None
