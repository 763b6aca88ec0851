"""Code of the user's own in a model: hooks, replaced `forward` methods and module classes."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from transformer_lens.hook_points import HookPoint

from mechprobe.engine.bridge.protocol import HookedModel, find_transformers_model
from mechprobe.errors import MechprobeError

_LIBRARY_HOOKS = (
    "transformer_lens.model_bridge.",
    "transformers.",
    "mechprobe.engine.bridge.",
    "mechprobe.engine.kernels.",
    "mechprobe.models.",
)
_ALIAS_HOOKS = ("transformer_lens.model_bridge.component_setup",)  # these forward one hook point to another
_LIBRARY_CLASSES = ("torch.", "transformer_lens.", "transformers", "peft.", "mechprobe.", "contextlib")


def _is_from(prefixes: tuple[str, ...], function: Any) -> bool:
    """`functools.wraps` copies `__module__`, so the module in which the code was written counts too."""
    function = getattr(function, "func", function)  # of a partial
    module_name = str(getattr(function, "__module__", ""))
    names = module_name, getattr(function, "__globals__", {}).get("__name__", module_name)
    return all(name.startswith(prefixes) for name in names)


def get_user_hooks(module: nn.Module) -> list[Any]:
    """Return the hooks and the replaced `forward` of one module that neither library put there."""
    attributes = vars(module)
    if not (attributes["_forward_hooks"] or attributes["_forward_pre_hooks"] or "forward" in attributes):
        return []
    handles = attributes.get("fwd_hooks", ())  # of a hook point
    ignored_ids = {handle.hook.id for handle in handles if _is_from(_ALIAS_HOOKS, getattr(handle, "user_hook", None))}
    hooks = [hook for key, hook in attributes["_forward_hooks"].items() if key not in ignored_ids]
    hooks += attributes["_forward_pre_hooks"].values()
    if "forward" in attributes and "_hf_hook" not in attributes:
        hooks.append(attributes["forward"])
    return [hook for hook in hooks if not _is_from(_LIBRARY_HOOKS, hook)]


def find_user_hooks(modules: Iterable[nn.Module]) -> list[Any]:
    """Return the user's hooks on all of `modules`, and torch's global hooks."""
    hooks = [*nn.modules.module._global_forward_hooks.values(), *nn.modules.module._global_forward_pre_hooks.values()]
    return hooks + [hook for module in modules for hook in get_user_hooks(module)]


def find_user_modules(hooked: HookedModel) -> dict[nn.Module, str]:
    """Return the modules of a bridge's language model that hold user code, each with its name in transformers."""
    if (model := find_transformers_model(hooked)) is None:
        return {}
    roots = [hooked._modules.get(name) for name in ("embed", "pos_embed", "blocks", "ln_final", "unembed")]
    inside = {module for root in roots if root is not None for module in nn.Module.modules(root)}
    return {
        module: name.replace("._original_component", "")
        for name, module in model.named_modules()
        if module in inside
        and not isinstance(module, HookPoint)
        and (get_user_hooks(module) or not _is_from(_LIBRARY_CLASSES, type(module).forward))
    }


@contextmanager
def track_skipped(modules: dict[nn.Module, str]) -> Iterator[dict[nn.Module, str]]:
    """Yield a copy of `modules`, from which each module is removed when it is called."""
    skipped = dict(modules)

    def mark_called(module: nn.Module, _: Any) -> None:
        skipped.pop(module, None)

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(mark_called))
        yield skipped


@contextmanager
def require_user_code_runs(hooked: HookedModel) -> Iterator[None]:
    """Raise if the forward passes in the block skip a module with user code. A bridge reimplements some modules."""
    with track_skipped(find_user_modules(hooked)) as skipped:
        yield
    if skipped:
        raise MechprobeError(
            f"{next(iter(skipped.values()))} has a hook or a forward method of your own, but TransformerLens never "
            "calls that module. Make the change on a transformers model before mp.load, or on a hook point of "
            "model.hooked."
        )
