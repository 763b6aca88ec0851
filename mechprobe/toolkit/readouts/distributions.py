"""Readouts of the next token's whole distribution."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Ints, to_builtin
from mechprobe.engine import AFTER_BLOCKS, LOGITS, Engine, select_rows
from mechprobe.errors import MechprobeError
from mechprobe.models.loaded import LoadedModel
from mechprobe.text.prompts import Continuation, Encoded, Span
from mechprobe.toolkit.readouts.read import read
from mechprobe.toolkit.readouts.readouts import Activations, Readout
from mechprobe.toolkit.readouts.spread import PerToken
from mechprobe.toolkit.readouts.terms import Points, Term

_ROWS_AT_ONCE = 128


class TokenSetLogProb(Readout):
    """The log of the probability that the next token is any of several, in nats: `[prompt]`.

    Args:
        tokens: Single tokens, as texts or ids.
        at: The span to average over; by default the last token.
    """

    site, is_recordable = LOGITS, False
    _ids: Ints

    def __init__(self, tokens: Sequence[str | int], *, at: Span | None = None) -> None:
        super().__init__(at=at)
        self.tokens = to_builtin(tokens)
        if not (isinstance(self.tokens, list) and self.tokens and all(isinstance(t, str | int) for t in self.tokens)):
            raise MechprobeError(f"tokens must be a list of texts or ids, as in ['I', 'As']; got {tokens!r:.80}.")

    def bound(self, model: LoadedModel) -> Self:
        bound = copy.copy(self)
        bound._ids = np.unique([model.single_token(token) for token in self.tokens])
        return bound

    def token_terms(self, prompts: Sequence[Encoded]) -> Iterator[Term]:
        """As for `LogProb`, an answer's first token follows the empty thought of a model that must think."""
        for term in super().token_terms(prompts):
            skipped = prompts[term.prompt].before(self.tokens) if self.span == "last" else ()
            yield term._replace(continuation=skipped, positions=term.positions + len(skipped)) if skipped else term

    def take(self, x: Any, layer: int, rows: Ints, points: Points) -> Tensor:
        log_probs = x.log_probs(np.repeat(rows, len(self._ids)), np.tile(self._ids, len(rows)))
        return log_probs.view(len(rows), -1).logsumexp(-1)


class KLDivergence(Readout):
    """KL(reference || this) of the next token's distribution, in nats: `[prompt]`.

    In a sweep the reference is the unpatched target. In a read it is the model without steering or edits.

    Args:
        at: The span to average over; by default the last token.
        responses: As for `Readout`.
    """

    site, needs_reference, is_recordable = LOGITS, True, False
    _engine: Engine
    _states: Tensor  # the reference's last residual stream, [prompt, column, token read, d_model]

    def __init__(self, *, at: Span | None = None, responses: Sequence[Continuation] | None = None) -> None:
        super().__init__(at=at, responses=responses)

    def with_reference(self, model: LoadedModel, prompts: Sequence[Encoded]) -> Self:
        model.require_unembedding()
        if edited := [edit.site for edit in model.steering.edits if edit.site.startswith(AFTER_BLOCKS)]:
            raise MechprobeError(f"KLDivergence cannot take its reference under an edit at {edited[0]!r}.")
        readout = PerToken(Activations(layers=-1, at=self.at, responses=self.responses))
        states = read(model, prompts, {"states": readout})["states"][..., 0, :]
        bound = copy.copy(self)
        bound._engine, bound._states = model.engine, states if self.column_axis else states[:, None]
        return bound

    def token_terms(self, prompts: Sequence[Encoded]) -> Iterator[Term]:
        """A term's `data` has the reference's state by position."""
        if len(prompts) != len(self._states):
            raise MechprobeError("KLDivergence cannot be split by turn. Use mp.PerToken, or read each turn's span.")
        for term in super().token_terms(prompts):
            states = self._states[term.prompt, term.column]
            if not np.isnan(term.weight) and int(states[:, 0].isfinite().sum()) != len(term.positions):
                raise MechprobeError(
                    f"In pair {term.prompt}, the span {self.span!r} differs in length between source and target, so "
                    "KLDivergence cannot compare them token by token."
                )
            yield term._replace(data=dict(zip(term.positions.tolist(), states, strict=False)))

    def take(self, x: Any, layer: int, rows: Ints, points: Points) -> Tensor:
        unembedding, values = self._engine.get_unembedding(), []
        for chunk in np.array_split(np.arange(len(rows)), -(-len(rows) // _ROWS_AT_ONCE)):
            states = [data[position] for data, position in zip(points.data[chunk], points.position[chunk], strict=True)]
            _, first, inverse = np.unique([id(state) for state in states], return_index=True, return_inverse=True)
            distinct = unembedding.create_logits(torch.stack([states[index] for index in first]))
            reference = select_rows(distinct.compute_rows(np.arange(len(first))).log_softmax(-1), inverse)
            difference = reference - x.compute_rows(rows[chunk]).log_softmax(-1).to(reference.device)
            values.append((reference.exp() * difference.masked_fill(reference.isinf(), 0)).sum(-1))
        return torch.cat(values)
