"""Directions in activation space, one vector for each layer."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.atomic import write_atomically
from mechprobe.engine import (
    CPU,
    HEAD_SITES,
    LOGITS,
    NEURON,
    PATTERN,
    HookedModel,
    get_hook_name,
    get_processing,
    to_cpu,
    upload,
)
from mechprobe.errors import MechprobeError
from mechprobe.figures.notebook import NotebookDisplay
from mechprobe.models import format1
from mechprobe.models.identity import weights_digest
from mechprobe.models.loaded import LoadedModel
from mechprobe.text.prompts import Span, names
from mechprobe.tidy import tidy
from mechprobe.toolkit.directions import files
from mechprobe.toolkit.directions.padding import infer_attention_mask


@dataclass(frozen=True, eq=False, repr=False)
class Direction(NotebookDisplay):
    """A vector for each layer, with the model and the position that it was fitted on.

    `-direction` is its opposite. `first + second`, `first - second` and `2 * first` act on the vectors, and have no
    class means. A direction without class means projects to the dot product with its unit vector.

    A direction is refused on a model with any other weight, adapter, tokenizer or weight processing; see `transfer`.

    Attributes:
        vectors: `[layer, d_model]`. Each is as long as the two classes' means are apart along it.
        origin: `[layer, d_model]`, midway between those means.
    """

    vectors: Float[Tensor, "layer d_model"]
    origin: Float[Tensor, "layer d_model"] = field(default_factory=lambda: torch.zeros((), device=CPU))
    site: str = "resid_post"
    position: str = "last"
    sign: str = "positive minus negative"
    method: str = "mean"
    model: str = ""  # from here on, all are empty in a direction built by hand, which fits any model of its shape
    processing: str = ""
    weights: str = ""
    tokenizer: str = ""
    signature: str = ""  # stands for the last two in a direction from format 1
    has_class_means: bool | None = None  # by default, whether `origin` was given
    # Row 0 of a `.pt` file. It is the embedding's or layer 0's, which only a model's layer count can tell.
    leading_row: Float[Tensor, " d_model"] | None = None

    def __post_init__(self) -> None:
        vectors = to_cpu(self.vectors, torch.float32).detach()
        if vectors.ndim != 2 or not vectors.isfinite().all():
            raise MechprobeError(
                "A direction needs finite vectors of shape [layer, d_model]. For one vector, use Direction.from_vector."
            )
        require_stream(self.site)
        if self.has_class_means is None:
            object.__setattr__(self, "has_class_means", np.ndim(self.origin) > 0)
        object.__setattr__(self, "vectors", vectors)
        object.__setattr__(self, "origin", to_cpu(self.origin, torch.float32).detach().expand_as(vectors))

    def __repr__(self) -> str:
        shape = "x".join(map(str, self.vectors.shape))
        return f"Direction({shape}, {self.sign}, {self.site} at {self.position}, {self.model or 'any model'})"

    def _list_display_tables(self) -> Mapping[str, pd.DataFrame]:
        return {"by layer": self.to_frame()}

    def __neg__(self) -> Direction:
        sign = " minus ".join(reversed(self.sign.split(" minus ")))
        leading_row = None if self.leading_row is None else -self.leading_row
        return replace(self, vectors=-self.vectors, sign=sign, leading_row=leading_row)

    def __add__(self, other: Direction) -> Direction:
        """Like any result of arithmetic, the sum has no class means, and projects to a dot product."""
        if not isinstance(other, Direction):
            return NotImplemented
        if self.weights and other.weights and self.weights != other.weights:
            raise MechprobeError(
                f"The directions were fitted on {self.model} and on {other.model}, with other weights. Call "
                "direction.transfer(model) on one first."
            )
        owner = self if self.weights or not other.weights else other
        rows = self.leading_row, other.leading_row
        leading_row = None if rows[0] is None or rows[1] is None else rows[0] + rows[1]
        return owner._replace_vectors(_stack_vectors([self, other]).sum(1), leading_row)

    def __sub__(self, other: Direction) -> Direction:
        return self + -other if isinstance(other, Direction) else NotImplemented

    def __mul__(self, factor: float) -> Direction:
        if not isinstance(factor, Real):
            return NotImplemented
        return self._replace_vectors(
            self.vectors * factor, None if self.leading_row is None else self.leading_row * factor
        )

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Direction:
        return self * (1 / divisor if divisor else np.inf) if isinstance(divisor, Real) else NotImplemented

    def select_layer(self, layer: int) -> Direction:
        """Return one layer's vector at every layer.

        Args:
            layer: Its index.
        """
        if not isinstance(layer, int | np.integer) or not -len(self.vectors) <= layer < len(self.vectors):
            raise MechprobeError(f"layer must be an index from 0 to {len(self.vectors) - 1}; got {layer!r}.")
        return replace(self._replace_vectors(self.vectors[layer].repeat(len(self.vectors), 1)), method=f"layer {layer}")

    def _replace_vectors(self, vectors: Tensor, leading_row: Tensor | None = None) -> Direction:
        changes: dict[str, Any] = {"origin": 0 * vectors, "has_class_means": False, "leading_row": leading_row}
        return replace(self, vectors=vectors, method="arithmetic", **changes)

    @property
    def fitted_span(self) -> list[str | int]:
        """The span at which it was fitted."""
        return [int(part) if re.fullmatch(r"-?\d+", part) else part for part in self.position.split(", ")]

    @property
    def prompt_span(self) -> Span:
        """The span of a prompt at which it was fitted; `last` if it was fitted on responses."""
        parts = [part for part in self.fitted_span if part != "response"] or ["last"]
        return parts[0] if len(parts) == 1 else parts

    def get_scale(self, layer: int) -> float:
        """Return the distance in the residual stream that one unit of projection stands for."""
        norm = self.vectors[layer].norm().item()
        return norm / 2 if self.has_class_means else float(norm > 0)

    @property
    def units(self) -> Float[Tensor, "layer d_model"]:
        """The vectors at unit length."""
        return _unit(self.vectors)

    def unit(self, layer: int) -> Float[Tensor, " d_model"]:
        """One layer's vector at unit length."""
        return _unit(self.vectors[layer])

    def along(
        self, x: Float[Tensor, "*pos d_model"], layer: int, *, raw: bool = False, centred: bool = True
    ) -> Float[Tensor, "*pos"]:
        """The projection at one layer. Unless `raw`, the fitted means sit at +1 and -1; NaN for a zero vector."""
        unit = upload(self.unit(layer), x.device)
        if raw:
            return x @ unit
        x = x - upload(self.origin[layer], x.device) if centred else x
        return x @ unit / self.get_scale(layer)

    def project(
        self, cache: Any, *, raw: bool = False, at: Span | None = None, attention_mask: Any = None
    ) -> Float[Tensor, "*batch layer"]:
        """Return the projection `[*batch, layer]` of any TransformerLens `ActivationCache`.

        Args:
            cache: It must have the direction's site in every layer.
            raw: Give the dot product with the unit vector. Otherwise the fitted means are at +1 and -1.
            at: `last`, or indices among each prompt's own tokens; by default where the direction was fitted.
            attention_mask: `[batch, pos]`. Without it, pad tokens at either end of a prompt count as padding.
        """
        if isinstance(cache, Tensor | np.ndarray) or not hasattr(cache, "keys"):
            raise MechprobeError(
                f"project takes an ActivationCache; got {type(cache).__name__}. For activations of one layer, use "
                "direction.along(x, layer)."
            )
        model = getattr(cache, "model", None)
        direction = self if model is None else self._check_weights(model, str(model.cfg.model_name))
        indices = [-1 if name == "last" else name for name in names(self.prompt_span if at is None else at)]
        if named := [name for name in indices if isinstance(name, str)]:
            raise MechprobeError(
                f"A cache has no span {named[0]!r}. Pass at='last' or indices, or use model.read with mp.Projection."
            )
        layers = range(len(direction.vectors))
        try:
            states = [cache[get_hook_name(self.site, layer)].detach().float() for layer in layers]
        except KeyError as error:
            raise MechprobeError(f"The cache has no {error}. Cache {self.site} at every layer.") from None
        values = torch.stack([direction.along(states[layer], layer, raw=raw).cpu() for layer in layers], -1)
        batch = values.reshape(-1, *values.shape[-2:])
        mask = infer_attention_mask(cache, *batch.shape[:2]) if attention_mask is None else to_cpu(attention_mask)
        try:
            means = [
                row[is_real][indices].mean(0)
                for row, is_real in zip(batch, mask.bool().view(batch.shape[:2]), strict=True)
            ]
        except (IndexError, RuntimeError) as error:
            raise MechprobeError(f"at={indices} or attention_mask does not fit the cached prompts: {error}") from None
        return torch.stack(means).view(*values.shape[:-2], -1)

    def check(self, model: LoadedModel) -> Direction:
        """Return it with one vector for each layer. Raise unless it was fitted on this model, or transferred to it."""
        direction = self._check_weights(model.engine.hooked, model.name)
        if self.tokenizer and model.tokenizer is not None and self.tokenizer != model.tokenizer_digest():
            raise self._build_mismatch_error("tokenizer is not that", model.name)
        return direction

    def transfer(self, model: LoadedModel) -> Direction:
        """Return the same vectors, declared fit for another model.

        Args:
            model: One of the same shape, such as a fine-tune.
        """
        return replace(self, **model.provenance(), signature="").check(model)

    @classmethod
    def from_vector(cls, vector: Any, model: LoadedModel, *, site: str = "resid_post") -> Direction:
        """Return a direction with one vector at every layer.

        Args:
            vector: `[d_model]`.
            model: The model that it is for.
            site: Where it is read and added by default.
        """
        if (values := to_cpu(vector)).shape != (model.d_model,):
            raise MechprobeError(
                f"The vector has shape {tuple(values.shape)}, and {model.name} needs ({model.d_model},)."
            )
        return cls(values.repeat(model.n_layers, 1), site=site, method="given").transfer(model)

    @classmethod
    def from_pca(cls, directions: Sequence[Direction] | Mapping[str, Direction], *, component: int = 0) -> Direction:
        """Return, at each layer, a principal axis of several directions' unit vectors.

        The axis points with their mean, and is as long as they typically reach along it.

        Args:
            directions: A list or a dict of them.
            component: Which axis. The vectors are not centred, so 0 is what they share.
        """
        directions = list(directions.values() if isinstance(directions, Mapping) else directions)
        if not directions:
            raise MechprobeError("from_pca needs at least one direction; got none.")
        first = directions[0]
        vectors = _stack_vectors(directions)
        if not 0 <= component < len(directions):
            raise MechprobeError(f"{len(directions)} directions have components 0 to {len(directions) - 1}.")
        axes = torch.linalg.svd(_unit(vectors).double(), full_matrices=False).Vh[:, component].float()
        reach = torch.einsum("lnd,ld->ln", vectors, axes)
        # Two opposed directions of one length have a mean of zero along the axis; the first then decides its sign.
        length = reach.square().mean(1).sqrt() * torch.where(reach.sum(1) + 1e-3 * reach[:, 0] < 0, -1, 1)
        origin = torch.stack([direction.origin for direction in directions]).mean(0)
        return replace(
            first, vectors=axes * length[:, None], origin=origin, method="pca of directions", leading_row=None
        )

    def cosine(self, other: Direction) -> Float[Tensor, " layer"]:
        """Return the cosine `[layer]` with another direction.

        Args:
            other: It has the same shape.
        """
        return _unit(_stack_vectors([self, other])).prod(1).sum(-1)

    def random(self, seed: int = 0) -> Direction:
        """Return a control: random vectors with the same norms.

        Args:
            seed: Of the random numbers.
        """
        noise = torch.randn(self.vectors.shape, generator=torch.Generator().manual_seed(seed), device=CPU)
        vectors = torch.nn.functional.normalize(noise, dim=-1) * self.vectors.norm(dim=-1, keepdim=True)
        leading_row = None if self.leading_row is None else self.leading_row.norm() * _unit(noise[0].flip(0))
        return replace(self, vectors=vectors, method="random", leading_row=leading_row)

    def to_frame(self) -> pd.DataFrame:
        """Each layer's norm, also as a share of the origin's."""
        norms = self.vectors.norm(dim=-1)
        return tidy({"layer": None}, norm=norms, relative_norm=norms / self.origin.norm(dim=-1))

    def save(self, path: str | Path) -> None:
        """Write a safetensors file that also records the model, weight processing, site, position and sign.

        Args:
            path: The file, which is replaced atomically.
        """
        write_atomically(Path(path), self.to_bytes())

    def to_bytes(self) -> bytes:
        """The content of that file."""
        return files.serialize_fields({attribute.name: getattr(self, attribute.name) for attribute in fields(self)})

    @classmethod
    def load(cls, path: str | Path, model: LoadedModel | None = None) -> Direction:
        """Read a direction from a file.

        Args:
            path: A file that `save` wrote; or a `.pt` file with one tensor, alone or in a dict. That is `[layer,
                d_model]`, `[layer + 1, d_model]` with the embedding first, or `[d_model]`.
            model: The model to check it against, whose layer count tells those layouts apart. Without it that happens
                on use, and until then `vectors` assumes an embedding row. A `[d_model]` tensor needs it.
        """
        if Path(path).suffix.lower() != ".pt":
            direction = cls(**files.read_fields(path))
        elif (rows := files.read_tensor(Path(path)).squeeze(0)).ndim == 2:
            direction = cls(rows[1:], method="imported", leading_row=rows[0].detach().float())
        elif model is None:
            raise MechprobeError(f"{path} holds one vector for all layers. Use mp.Direction.load(path, model).")
        else:
            direction = cls.from_vector(rows, model)
        return direction if model is None else direction.check(model)

    @classmethod
    def from_bytes(cls, content: bytes) -> Direction:
        """The inverse of `to_bytes`."""
        return cls(**files.deserialize_fields(content))

    def export_gguf(self, path: str | Path, *, architecture: str = "llama") -> None:
        """Write a llama.cpp control vector, in which `direction.l` is layer l. That format has no layer 0.

        Args:
            path: The file. Writing it needs the extra `gguf`.
            architecture: The model's, as llama.cpp names it.
        """
        files.write_control_vector(self._get_block_outputs(), Path(path), architecture)

    def export_persona_vector(self, path: str | Path) -> None:
        """Write the `[layer + 1, d_model]` tensor that persona-vector code loads; row l + 1 is layer l.

        Args:
            path: The file, for `torch.load`.
        """
        files.write_persona_vector(self._get_block_outputs(), Path(path))

    def _get_block_outputs(self) -> Tensor:
        if self.site != "resid_post" or self.processing == "processed":
            raise MechprobeError("Other tools add vectors to block outputs of raw weights. Fit at resid_post on those.")
        return self.vectors

    def _check_weights(self, hooked: HookedModel, name: str) -> Direction:
        shape = (hooked.cfg.n_layers, hooked.cfg.d_model)
        if self.leading_row is not None and len(self.vectors) in (shape[0] - 1, shape[0]):
            vectors = torch.cat([self.leading_row[None], self.vectors])[-shape[0] :]
            return replace(self, vectors=vectors, origin=vectors * 0, leading_row=None)._check_weights(hooked, name)
        if self.vectors.shape != shape:
            raise MechprobeError(
                f"This direction is {tuple(self.vectors.shape)} [layer, d_model], and {name} needs {shape}. "
                "Fit one on this model with mp.contrast."
            )
        if self.processing and self.processing != get_processing(hooked):
            raise MechprobeError(
                f"This direction was fitted on {self.processing} weights, and those of {name} are "
                f"{get_processing(hooked)}, which changes the residual stream. Fit it again on this model."
            )
        if (self.weights and self.weights != weights_digest(hooked)) or (
            self.signature and self.signature != format1.signature(hooked)
        ):
            raise self._build_mismatch_error("weights are not those", name)
        return self

    def _build_mismatch_error(self, difference: str, name: str) -> MechprobeError:
        return MechprobeError(
            f"This direction was fitted on {self.model}, whose {difference} of this {name}. Fit it again, or call "
            "direction.transfer(model) if you mean to carry it across."
        )


def require_direction(value: Any, taker: str) -> Direction:
    if not isinstance(value, Direction):
        raise MechprobeError(
            f"{taker} takes a Direction, not a {type(value).__name__}. Wrap [layer, d_model] vectors in "
            "mp.Direction(vectors)."
        )
    return value


def list_directions(value: Any, taker: str) -> list[Direction]:
    """One direction counts as a list of one."""
    return [require_direction(own, taker) for own in (value if isinstance(value, list | tuple) and value else [value])]


def compute_bases(directions: Sequence[Direction]) -> Float[Tensor, "layer direction d_model"]:
    """Return an orthonormal basis of the directions' span at each layer. Rows beyond its rank are zero."""
    _, singular_values, basis = torch.linalg.svd(_unit(_stack_vectors(directions)).double(), full_matrices=False)
    return (basis * (singular_values > 1e-5)[..., None]).float()


def require_stream(site: str) -> None:
    if site in (LOGITS, NEURON, PATTERN, *HEAD_SITES, *HEAD_SITES.values()):
        raise MechprobeError(
            f"A direction lives in the residual stream, so it has no meaning at the site {site!r}. Use resid_pre, "
            "resid_mid, resid_post, attn_out or mlp_out."
        )


def _stack_vectors(directions: Sequence[Direction]) -> Tensor:
    """[layer, direction, d_model]"""
    given = [require_direction(direction, "This") for direction in directions]
    if (
        len({(direction.site, direction.vectors.shape) for direction in given}) != 1
        or len({direction.processing for direction in given} - {""}) > 1
    ):
        raise MechprobeError("The directions must have one shape, one site and one kind of weight processing.")
    return torch.stack([direction.vectors for direction in given], 1)


def _unit(vectors: Tensor) -> Tensor:
    return torch.nn.functional.normalize(vectors, dim=-1, eps=1e-30)
