"""Readouts: what to measure in a pass. Each is a weighted sum of a value that it takes at single tokens."""

import copy
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.arrays import Ints
from mechprobe.engine import HEAD_SITES, LOGITS, NEURON, PATTERN, STREAM_SITES, get_hook_name, parse_site, select_rows
from mechprobe.errors import MechprobeError
from mechprobe.models.loaded import Layers, LoadedModel
from mechprobe.text.prompts import Continuation, Encoded, Span, covers_response, names
from mechprobe.toolkit.directions.direction import Direction, require_direction, require_stream
from mechprobe.toolkit.readouts.terms import Points, Term

_OPTION_REPR = reprlib.Repr(maxlevel=2, maxlist=3, maxother=100)


def per_prompt(values: Sequence[Any], prompts: Sequence[Encoded], what: str) -> Sequence[Any]:
    if isinstance(values, str):
        return [values] * len(prompts)
    if len(values) != len(prompts):
        raise MechprobeError(f"There are {len(prompts)} prompts and {len(values)} {what}; give one for each prompt.")
    return list(values)  # a pandas Series would be indexed by label


class Readout:
    """Something to measure: `[prompt, layer, *axes]`. For one of your own, subclass this and write `measure`.

    ```python
    class Norm(mp.Readout):
        def measure(self, x, layer):  # [pos, d_model] to [pos]
            return x.norm(dim=-1)
    ```

    Args:
        site: By default `resid_post`. `logits` has no layer axis.
        at: The span to average over; by default the response if there are any, and else the last token.
        layers: By default all that have the site.
        responses: A continuation for each prompt. A result of `generate` gives the sampled tokens themselves; several
            samples then add the axis `answer`, and an empty one gives NaN.
    """

    site = "resid_post"
    axes: tuple[str, ...] = ()  # names for the axes that `measure` adds
    labels: Sequence[str] | None = None  # along one of those
    labelled_axis = 0
    column_axis: str | None = None  # the name of an axis between prompt and layer, if terms use columns
    per_token = False  # whether each position keeps its own value
    scores_tokens = False  # whether its values are log-probabilities of its terms' `scored` tokens
    pools_layers = False  # whether `take` gets all layers at once, as [layer, pos, ...], and so returns them
    is_recordable = True  # whether `generate` can take it from its own passes
    needs_reference = False  # whether it compares with another run; see `with_reference`
    at: Span | None = None
    layers: Layers = None
    responses: Sequence[Continuation] | None = None

    def __init__(
        self,
        *,
        site: str | None = None,
        at: Span | None = None,
        layers: Layers = None,
        responses: Sequence[Continuation] | None = None,
    ) -> None:
        given = {"site": site, "at": at, "layers": layers, "responses": responses}
        vars(self).update({name: value for name, value in given.items() if value is not None})  # else the class's own
        if (parsed := parse_site(self.site, self.layers))[0] != self.site:
            self.site, self.layers = parsed
        self._set_answer_axis()
        _ = self.span

    def __repr__(self) -> str:
        options = {name: value for name, value in vars(self).items() if value is not None and not name.startswith("_")}
        arguments = ", ".join(f"{name}={_OPTION_REPR.repr(value)}" for name, value in options.items())
        return f"{type(self).__name__}({arguments})"

    @property
    def span(self) -> Span:
        """Where it reads: `at`, which by default is the response if there are any, and else the last token."""
        if self.at is None:
            return "last" if self.responses is None else "response"
        if self.responses is not None and not covers_response(self.at):
            raise MechprobeError(f"The span {self.at!r} does not reach the responses. Use 'response' or 'all'.")
        return self.at

    def width(self, model: LoadedModel) -> int:
        """How many values `measure` gives for a token, if that is known beforehand."""
        return 1

    def estimate_width(self, model: LoadedModel, layer: int) -> int:
        """Return `width`, or the size of what a subclass's `measure` gives for one row of zeros."""
        if type(self).width is not Readout.width or self.scores_tokens:
            return self.width(model)
        row = torch.zeros(1, Activations(site=self.site, layers=self.layers).width(model), device=model.engine.device)
        if head_count := model.engine.sites.get_head_count(self.site, layer):
            row = row.view(1, head_count, -1)
        try:
            return self.measure(row, layer).numel()
        except Exception:  # the real read reports a fault of `measure`, with real activations
            return 1

    def measure(self, x: Float[Tensor, " pos *site"], layer: int) -> Float[Tensor, " pos *axes"]:
        """Return the values `[pos, *axes]`.

        Args:
            x: Float32 activations `[pos, *site]`, which must not be changed. Rows come from many prompts, so treat each
                independently.
            layer: Their layer.
        """
        raise NotImplementedError

    def bound(self, model: LoadedModel) -> Self:
        """This readout, ready to read the model. Raise if it does not fit."""
        return self

    def moved_to(self, model: LoadedModel) -> Self:
        """Bound to a sibling of the model, such as a fine-tune, with no check of whose it is."""
        return self

    def with_reference(self, model: LoadedModel, prompts: Sequence[Encoded]) -> Self:
        """This readout, comparing with what `model` gives on `prompts`. Called only if it `needs_reference`."""
        return self

    def with_responses(self, responses: Any) -> Self:
        """This readout on the answers that `generate` samples, as far as its span reaches them."""
        if not self.is_recordable or self.responses is not None:
            raise MechprobeError(
                f"generate cannot take {self!r:.80} from its own passes. Use model.read afterwards, with the samples "
                "as responses= or as answers."
            )
        extended = copy.copy(self)
        if self.at is None or covers_response(self.at):
            extended.responses = responses
            extended._set_answer_axis()
        return extended

    def _set_answer_axis(self) -> None:
        if any(len(answers) > 1 for answers in getattr(self.responses, "ids", ())):
            self.column_axis = "answer"

    def terms(self, prompts: Sequence[Encoded]) -> Iterator[Term]:
        """Where to read, and with what weight. A mean leaves out the first token unless the span names its index."""
        drops_first = 0 not in names(self.span)  # its norm can be a hundred times the others', whatever the token is
        for term in self.token_terms(prompts):
            if drops_first and len(term.positions) > 1 and term.positions[0] == 0:
                term = term._replace(positions=term.positions[1:])
            yield term._replace(weight=term.weight / len(term.positions))

    def token_terms(self, prompts: Sequence[Encoded]) -> Iterator[Term]:
        """Every token that it reads, before any averaging."""
        is_sampled = hasattr(self.responses, "ids")  # then the very tokens are read, and not their text
        given = getattr(self.responses, "ids", self.responses)
        responses: Sequence[Any] = [None] * len(prompts) if given is None else per_prompt(given, prompts, "responses")
        for index, (prompt, own) in enumerate(zip(prompts, responses, strict=True)):
            for column, answer in enumerate(own if is_sampled else [own]):
                is_empty = answer is None or (is_sampled and not answer)
                response, skipped = ((), ()) if is_empty else (prompt.continuation(answer), prompt.before(answer))
                start = len(prompt) + len(skipped)
                positions = np.concatenate([prompt.positions(self.span), start + np.arange(len(response))])
                if len(positions):
                    yield Term(index, column, skipped + response, positions, 1.0)
                elif is_sampled:  # any token gives the value its shape
                    yield Term(index, column, (), prompt.positions("last"), np.nan)
                else:
                    raise MechprobeError(
                        f"The span {self.span!r} is empty in prompt {index}. For 'response', pass responses=."
                    )

    def take(self, x: Any, layer: int, rows: Ints, points: Points) -> Tensor:
        """The value at each of a pass's `rows`, which are those of `points`."""
        unique, inverse = np.unique(rows, return_inverse=True)
        if self.site == PATTERN:
            raise MechprobeError("Read site='pattern' with mp.AttentionWeights, or use site='attn.hook_pattern'.")
        if self.site == LOGITS:
            chunks = np.array_split(unique, -(-len(unique) // 128))
            values = torch.cat([self.measure(x.compute_rows(chunk), layer) for chunk in chunks])
        else:
            values = self.measure(select_rows(x, unique).float(), layer)
        if not isinstance(values, Tensor) or values.shape[:1] != unique.shape:
            raise MechprobeError(f"{type(self).__name__}.measure must return a tensor with one row for each token.")
        return select_rows(values, inverse)


class Activations(Readout):
    """The activations themselves: `[prompt, layer, d_model]` in the residual stream. The options are `Readout`'s."""

    @property
    def axes(self) -> tuple[str, ...]:  # type: ignore[override]
        if self.site in HEAD_SITES:
            return "head", "d_head"
        return ("d_model",) if self.site in STREAM_SITES else ("neuron",) * (self.site == NEURON)

    def width(self, model: LoadedModel) -> int:
        cfg = model.engine.hooked.cfg
        if self.site in HEAD_SITES:
            return model.engine.sites.get_head_count(self.site, model.layers(self.site, self.layers)[0]) * cfg.d_head
        known = {NEURON: cfg.d_mlp, "mlp.hook_pre": cfg.d_mlp, "mlp.hook_post": cfg.d_mlp, LOGITS: cfg.d_vocab}
        return model.d_model if self.site in STREAM_SITES else known.get(self.site) or 1

    def measure(self, x: Float[Tensor, " pos *site"], layer: int) -> Float[Tensor, " pos *site"]:
        return x


class Projection(Readout):
    """Activations along a direction, scaled to put the two fitted means at +1 and -1: `[prompt, layer]`.

    Args:
        direction: From `contrast`, a run or a file.
        raw: Give the dot product with the unit vector instead.
        site: By default the direction's own. At another, such as `mlp_out`, values keep their scale and have no origin,
            so that components add up.
        at: The span to average over. By default it is where the direction was fitted, or `last` if that was on
            responses and there are none.
        layers: By default all.
        responses: As for `Readout`.
    """

    site = ""  # the direction's own

    def __init__(
        self,
        direction: Direction,
        *,
        raw: bool = False,
        site: str | None = None,
        at: Span | None = None,
        layers: Layers = None,
        responses: Sequence[Continuation] | None = None,
    ) -> None:
        self.direction = require_direction(direction, "Projection")
        self.raw = raw
        super().__init__(site=site or self.site or direction.site, at=at, layers=layers, responses=responses)
        require_stream(self.site)

    def bound(self, model: LoadedModel) -> Self:
        bound = copy.copy(self)
        bound.direction = self.direction.check(model)
        return bound

    @property
    def span(self) -> Span:
        """Without `at`, it reads where the direction was fitted, if that fits the presence of `responses`."""
        fitted = self.direction.fitted_span
        if self.at is None and self.responses is None:
            return self.direction.prompt_span
        return fitted if self.at is None and covers_response(fitted) else super().span

    def measure(self, x: Float[Tensor, "pos d_model"], layer: int) -> Float[Tensor, " pos"]:
        if x.shape[-1] != self.direction.vectors.shape[-1]:
            raise MechprobeError(f"{self.site} is not as wide as the residual stream, so a direction does not fit it.")
        at_home = get_hook_name(self.site, layer) == get_hook_name(self.direction.site, layer)
        return self.direction.along(x, layer, raw=self.raw, centred=at_home)
