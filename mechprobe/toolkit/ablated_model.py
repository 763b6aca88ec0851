"""`mp.export_ablated_model`: a copy of the model in which nothing writes along a direction."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from mechprobe.engine import CPU, LOGITS, NEURON, find_transformers_model, get_processing, require_free_memory
from mechprobe.errors import MechprobeError
from mechprobe.toolkit.directions.direction import Direction, compute_bases, list_directions
from mechprobe.toolkit.model import Model
from mechprobe.toolkit.readouts.readouts import Activations

_TOLERANCE = 1e-3  # in any log-probability, between the exported weights and the hooks


def export_ablated_model(
    model: Model, direction: Direction | Sequence[Direction], *, layer: int, output_directory: str | Path
) -> Path:
    """Save the model with a vector projected out of its embedding and of every block's two outputs.

    Plain transformers loads the result, which is in float32 with untied embeddings. It is written only if it agrees
    within 1e-3 with `model.steer(..., mode="ablate", site="all", at=["all", 0])`. That rules out models with a norm
    after a block's output, such as Gemma, and hybrids and mixtures of experts.

    Args:
        model: From `mp.load`.
        direction: One, or several to remove their span.
        layer: The layer whose vector is used everywhere.
        output_directory: Where the model and its tokenizer are saved.
    """
    hooked, path = model.engine.hooked, Path(output_directory)
    directions = [own.check(model).select_layer(layer) for own in list_directions(direction, "export_ablated_model")]
    if (original := find_transformers_model(hooked)) is None or get_processing(hooked) != "raw" or model.steering.edits:
        raise MechprobeError("Only an unsteered model with raw transformers weights can be exported. Load it by name.")
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise MechprobeError(f"output_directory={str(path)!r} exists and is not empty. Choose a new one.")
    modules = dict(_list_plain_modules(original))
    tensors = {prefix + name: own for prefix, module in modules.items() for name, own in _list_own_tensors(module)}
    require_free_memory(
        4 * sum(tensor.numel() for tensor in tensors.values()), "A float32 copy of the model", "Free some memory."
    )
    state = {
        name: tensor.to(CPU, torch.float32 if tensor.is_floating_point() else None) for name, tensor in tensors.items()
    }
    basis, writers = compute_bases(directions)[0], _list_writers(model)
    for prefix, module in modules.items():
        for name in ("weight", "bias") if module in writers else ():
            if (tensor := state.get(prefix + name)) is not None:
                axis = 0 if isinstance(module, nn.Linear) else -1
                rows = tensor.movedim(axis, -1)
                state[prefix + name] = (rows - rows @ basis.T @ basis).movedim(-1, axis).contiguous()
    config = copy.deepcopy(original.config)
    for own in (config, config.get_text_config()):
        own.tie_word_embeddings, own.output_attentions, own.dtype = False, False, torch.float32
    with CPU:
        exported = type(original).from_pretrained(None, config=config, state_dict=state, dtype=torch.float32)
    exported.generation_config = original.generation_config
    _require_agreement(model, directions, exported)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as temporary:
        for part in filter(None, (exported, model.tokenizer)):
            part.save_pretrained(Path(temporary, "model"))
        Path(temporary, "model").replace(path)
    return path


def _list_plain_modules(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the transformers modules inside a bridge's wrappers, each with the prefix of its weights' names."""
    while (inner := module._modules.get("_original_component")) is not None:
        module = inner
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None and name != "parametrizations":
            yield from _list_plain_modules(child, f"{prefix}{name}.")


def _list_own_tensors(module: Any) -> Iterator[tuple[str, Tensor]]:
    """Half-precision matrices lie behind a parametrization that upcasts them."""
    stored = {name: steps.original for name, steps in (module._modules.get("parametrizations") or {}).items()}
    for name, tensor in (module._parameters | module._buffers | stored).items():
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield name, tensor.detach()


def _list_writers(model: Model) -> set[nn.Module]:
    """Return the modules whose outputs are added to the residual stream."""
    hooked, sites = model.engine.hooked, model.engine.sites
    writers = {part.original_component for name in ("embed", "pos_embed") if (part := getattr(hooked, name, None))}
    for layer in range(model.n_layers):
        for site in ("head", NEURON):
            module = (located := sites.find_site(site, layer)) and sites.get_module(located)[0]
            if not isinstance(module, nn.Linear | Conv1D):
                raise MechprobeError(
                    f"Layer {layer} of {model.name} has no single matrix after site={site!r}, so its weights cannot be "
                    "orthogonalised. Use model.steer(..., mode='ablate', site='all')."
                )
            writers.add(module)
    return writers


def _require_agreement(model: Model, directions: Sequence[Direction], exported: Any) -> None:
    tokens = np.random.default_rng(0).integers(model.engine.shape.d_vocab, size=12).tolist()
    with model.arithmetic("float32"), model.steer(directions, layers="all", mode="ablate", site="all", at=["all", 0]):
        expected = model.read([tokens], {"logits": Activations(site=LOGITS)})["logits"][0]
    with torch.no_grad(), CPU:
        actual = exported.eval()(torch.tensor([tokens])).logits[0, -1]
    if not (error := (actual.log_softmax(-1) - expected.log_softmax(-1)).abs().max()) <= _TOLERANCE:
        raise MechprobeError(
            f"The orthogonalised weights of {model.name} differ from ablation by hooks by {error:.2g} nats, so nothing "
            "was written. A norm after a block's output matrix causes that, as do edits to fused weights in memory. "
            "Use model.steer(..., mode='ablate', site='all')."
        )
