"""Adapters, through peft. They are merged into float32 weights, so that every path and every hook sees them."""

from __future__ import annotations

import json
import warnings
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from mechprobe.engine import require_free_memory
from mechprobe.errors import MechprobeError
from mechprobe.models.hub import fetch_file, get_commit

CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: Path
    base: str | None
    base_revision: str | None

    @classmethod
    def find(cls, name: str, revision: str | None) -> Adapter | None:
        """The adapter in a folder or hub repository, if it holds one."""
        if (path := fetch_file(name, CONFIG, revision)) is None:
            return None
        config = json.loads(Path(path).read_bytes())
        if str(config.get("init_lora_weights")).startswith("pissa_niter"):
            raise MechprobeError(
                f"The adapter {name} needs base weights that a randomised SVD produced, which cannot be reproduced. "
                "Save it with path_initial_model_for_weight_conversion, or pass the trained PeftModel to mp.load."
            )
        return cls(name, Path(path).parent, config.get("base_model_name_or_path"), config.get("revision"))

    @property
    def pinned(self) -> str | None:
        return get_commit(self.name, self.folder)

    def weights_file(self) -> Path:
        """Downloaded, if need be."""
        for suffix in ("safetensors", "bin"):
            if path := fetch_file(self.name, f"adapter_model.{suffix}", self.pinned):
                return path
        raise MechprobeError(f"The adapter {self.name} has no adapter_model.safetensors. Save it again.")

    @cached_property
    def tensor_shapes(self) -> dict[str, list[int]]:
        """The shape of each saved tensor, by its name in the base model."""
        if (path := self.weights_file()).suffix == ".bin":
            shapes = {key: list(x.shape) for key, x in torch.load(path, map_location="meta", weights_only=True).items()}
        else:
            with safe_open(path, "pt") as file:
                shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        return {key.removeprefix("base_model.model."): shape for key, shape in shapes.items()}

    def find_changed_modules(self, model: nn.Module) -> set[str]:
        """Return the names of the modules of `model` whose own weights the adapter changes or replaces."""
        owners = {
            name for name, module in model.named_modules() if next(module.parameters(recurse=False), None) is not None
        }
        prefixes = {
            key[:index] for key in self.tensor_shapes for index, character in enumerate(key) if character == "."
        }
        return owners & prefixes

    def attach(self, model: Any) -> Any:
        """Return a PeftModel around `model`. No weight of `model` is written to, since another model may share it."""
        self._resize_vocabulary(model)
        # peft loads trained biases in place, and PiSSA and OLoRA recompute the base weights in the type that they have.
        _copy_in_float32(model, [model.get_submodule(name) for name in self.find_changed_modules(model)])
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Found missing adapter keys")
                tuned = _peft().PeftModel.from_pretrained(model, self.folder, torch_device="cpu")
            report = tuned.load_adapter(self.folder, tuned.active_adapter, torch_device="cpu")  # only this call reports
        except (RuntimeError, ValueError) as error:
            raise self._describe_mismatch(" ".join(str(error).split())[:300]) from None
        # After a resize, peft saves a trained embedding table twice, and reads the copy without this infix.
        unused = [key for key in report.unexpected_keys if ".modules_to_save." not in key]
        if strays := [*report.missing_keys, *unused]:  # peft would leave them out
            raise self._describe_mismatch(f"only one of them has {strays[0]}")
        return tuned.eval()

    def _resize_vocabulary(self, model: Any) -> None:
        """An adapter that was trained with added tokens holds whole embedding tables of the new size."""
        tables = model.get_input_embeddings(), model.get_output_embeddings()
        row_counts = {
            module: self.tensor_shapes[key][0]
            for name, module in model.named_modules()
            for key in (f"{name}.weight", f"{name}.base_layer.weight", f"{name}.token_adapter.base_layer.weight")
            if module in tables and key in self.tensor_shapes
        }
        if (row_count := max(row_counts.values(), default=len(tables[0].weight))) == len(tables[0].weight):
            return
        if len(row_counts) < 2 and tables[0].weight is not tables[1].weight:
            raise MechprobeError(
                f"The adapter {self.name} has a vocabulary of {row_count:,} tokens but only one of the two embedding "
                "tables. Save it with save_embedding_layers=True."
            )
        model.resize_token_embeddings(row_count, mean_resizing=False)

    def _describe_mismatch(self, cause: str) -> MechprobeError:
        return MechprobeError(
            f"The adapter {self.name} does not fit this model ({cause}). It records {self.base} as its base. Build the "
            "PeftModel as in training, with the same model class, and pass that to mp.load."
        )


def _copy_in_float32(model: nn.Module, modules: list[nn.Module]) -> None:
    """Replace the weights of `modules` by float32 copies, everywhere in `model`, so that tied weights stay tied."""
    weights = {weight for module in modules for weight in module.parameters(recurse=False)}
    for device in {weight.device for weight in weights}:
        size = sum(4 * weight.numel() for weight in weights if weight.device == device)
        require_free_memory(size, "Merging the adapter", "Free some, or merge it yourself and save the result.", device)
    slots = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        slots[id(weight)].append(name.rpartition("."))
    while weights:  # one at a time, so that each original can be freed
        weight = weights.pop()
        copied = nn.Parameter(weight.detach().to(torch.float32, copy=True))
        for owner, _, name in slots[id(weight)]:
            setattr(model.get_submodule(owner), name, copied)


def has_adapters(model: nn.Module) -> bool:
    return any(type(module).__module__.startswith("peft.") for module in model.modules())


@torch.no_grad()
def merged(model: Any) -> Any:
    """The transformers model inside, with its active adapters in its weights. The modules of `model` are used up.

    A weight that an adapter changes is replaced and never written to, since another model may share it.
    """
    if isinstance(model, _peft().PeftModel):
        if model.active_peft_config.is_prompt_learning:
            raise MechprobeError("This adapter adds virtual tokens, which cannot be merged into weights. Use a LoRA.")
        model = model.get_base_model()
    layers = [module for module in model.modules() if isinstance(module, _peft().tuners.tuners_utils.BaseTunerLayer)]
    for layer in layers:
        if layer.disable_adapters and layer.merged:
            raise MechprobeError("This model's adapter is both merged and disabled. Call its unmerge_adapter() first.")
    changed = [layer.get_base_layer() for layer in layers if not (layer.disable_adapters or layer.merged)]
    for base in changed:
        _copy_in_float32(base, [base])  # which also unties it
    for layer in layers:
        has_adapter_bias = any(getattr(layer, "lora_bias", {}).values())
        if has_adapter_bias and (base := layer.get_base_layer()).bias is None:
            base.bias = nn.Parameter(base.weight.new_zeros(base.out_features))
    try:
        _unwrap_children(model)
    except NotImplementedError as error:
        raise MechprobeError(f"peft cannot merge this kind of adapter into weights. Use a LoRA. {error}") from None
    model.__dict__.pop("peft_config", None)
    model._hf_peft_config_loaded = False
    return model


def _unwrap_children(parent: nn.Module) -> None:
    """As peft's `merge_and_unload`, which a model that transformers gave its adapter lacks."""
    child: Any
    for name, child in list(parent.named_children()):
        if hasattr(child, "unload_and_optionally_merge_module"):
            merge = not child.disable_adapters
            child = child.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
        elif hasattr(child, "get_base_layer"):
            layer = child
            while hasattr(layer, "base_layer"):
                if not (layer.disable_adapters or layer.merged):
                    layer.float().merge()
                layer = layer.base_layer
            child = layer
        setattr(parent, name, child)
        _unwrap_children(child)


def _peft() -> Any:
    try:
        import peft
    except ImportError:
        raise MechprobeError("Adapters need the peft package: pip install peft") from None
    return peft
