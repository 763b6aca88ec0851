"""The model as users meet it."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from mechprobe.engine import Edit, Job, Steering, attach_hooks, parse_site, require_user_code_runs
from mechprobe.errors import MechprobeError
from mechprobe.models.loaded import Layers, LoadedModel
from mechprobe.text.prompts import Prompt, Prompts, Span, as_list, names
from mechprobe.toolkit import sampling
from mechprobe.toolkit.directions.direction import Direction
from mechprobe.toolkit.interventions.steering import Mode, create_steering_edits, steered_hooks, users_edit
from mechprobe.toolkit.readouts.labels import Labels, parse_labels
from mechprobe.toolkit.readouts.read import read_together
from mechprobe.toolkit.readouts.readouts import Readout
from mechprobe.toolkit.readouts.request import Request
from mechprobe.toolkit.readouts.results import Results


class Model(LoadedModel):
    """A TransformerLens model, `hooked`, with fast and exact ways to read it. Get one from `mp.load`.

    It is not safe to share between threads.
    """

    def read(
        self,
        prompts: Prompts,
        readouts: Mapping[str, Readout],
        *,
        path: Literal["auto", "plain"] = "auto",
        labels: Labels = None,
    ) -> Results:
        """Take every readout from the same forward passes.

        A result that would not fit in memory is refused before any work. If a prompt's activations are infinite or NaN,
        the error names it, and the error's `results` hold the values of all other prompts.

        Args:
            prompts: One prompt or a list.
            readouts: What to measure, by name.
            path: `plain` runs one whole sequence at a time, which is slowest and simplest.
            labels: A DataFrame with a row for each prompt, whose columns the result keeps.
        """
        frame = parse_labels(labels, len(prompts := as_list(prompts)))
        return replace(self.read_together([(prompts, readouts)], path=path)[0], labels=frame)

    def read_together(
        self, reads: Sequence[tuple[Prompts, Mapping[str, Readout]]], *, path: Literal["auto", "plain"] = "auto"
    ) -> list[Results]:
        """Give several reads the same passes, which makes many small ones faster on a GPU.

        Args:
            reads: Pairs of prompts and readouts.
            path: As for `read`.
        """
        if path not in ("auto", "plain"):
            raise MechprobeError(f"path must be 'auto' or 'plain', not {path!r}.")
        return read_together(
            self, [(self.encode(prompts), readouts) for prompts, readouts in reads], plain=path == "plain"
        )

    def cache(self, prompt: Prompt, **options: Any) -> Any:
        """Return an ordinary `ActivationCache`, with any steering included.

        Args:
            prompt: One prompt.
            **options: Those of TransformerLens's `run_with_cache`.
        """
        request = Request(self, self.encode([prompt]), path="plain")
        request.sequence(0, ())
        rows = request.tree().rows
        tokens = torch.tensor(rows[None, :, 0], dtype=torch.long, device=self.engine.device)
        hooks = Job(request.edits, ()).build_hooks(np.arange(len(rows)), rows)
        with (
            self.engine.activate(),
            attach_hooks(self.engine.sites, hooks, (1, len(rows))),
            require_user_code_runs(self.engine.hooked),
        ):
            try:
                return self.engine.hooked.run_with_cache(tokens, **options)[1]
            except ValueError as error:
                raise MechprobeError(f"TransformerLens's run_with_cache failed on {self.name}: {error}") from error

    def generate(
        self,
        prompts: Prompts,
        *,
        samples: int = 1,
        max_tokens: int = 64,
        temperature: float = 0.6,
        top_p: float = 0.95,
        seed: int | Sequence[int] = 0,
        streams: Sequence[int] | None = None,
        readouts: Mapping[str, Readout] | None = None,
    ) -> sampling.Samples:
        """Sample answers. An answer's random numbers depend on its prompt and the seed, and not on the batch.

        Args:
            prompts: One prompt or a list.
            samples: Answers for each prompt.
            max_tokens: The longest answer.
            temperature: 0 is greedy.
            top_p: The probability of the nucleus.
            seed: One, or one for each prompt.
            streams: A number for each prompt. Prompts with the same one get the same random numbers at every step.
            readouts: Taken in the same passes, by default over each answer, and returned as `samples.results`.
                Log-probabilities, `KLDivergence` and `AttentionWeights` need a later read.
        """
        return sampling.generate(
            self, self.encode(prompts), sampling.Rule(samples, max_tokens, temperature, top_p), seed, streams, readouts
        )

    @contextmanager
    def steer(
        self,
        direction: Direction | Sequence[Direction],
        *,
        layers: Layers,
        strength: float | Sequence[float] = 1.0,
        mode: Mode = "add",
        at: Span = "all",
        site: str | None = None,
    ) -> Iterator[None]:
        """Edit activations along a direction in every `read`, `generate`, `cache` and `patch` inside the `with` block.

        Blocks nest. TransformerLens's own calls on `hooked` are steered too, which needs `at="all"`.

        Args:
            direction: With `ablate` also several, whose span is removed.
            layers: An index, several, or `all`.
            strength: One value, or one for each prompt of the calls in the block.
            mode: `add` adds `strength` times the vector. `ablate` removes that share of the component along it. `cap`
                holds the scaled projection at or below `strength`; for a floor, cap `-direction`.
            at: The span that is edited. `ablate` and `cap` skip the first token unless its index is named.
            site: By default the direction's own. `all` ablates the embedding and each block's two outputs.
        """
        with ExitStack() as stack:
            for edit in create_steering_edits(self, direction, layers, mode, strength, site):
                stack.enter_context(self._editing(edit, at))
            yield

    def steered(self, direction: Direction, layers: Layers, strength: float = 1.0) -> Self:
        """Return a second model on the same weights that is always steered. It has no `hooked` of its own.

        Args:
            direction: What is added at all positions.
            layers: Where.
            strength: The multiple of the vector.
        """
        (edit,) = create_steering_edits(self, direction, layers, "add", strength)
        other = copy.copy(self)
        other._is_steered_copy = True
        other.steering = Steering((*self.steering.edits, edit), (*self.steering.spans, names("all")))
        return other

    @contextmanager
    def edit(
        self,
        function: Callable[[Tensor, int], Tensor],
        *,
        site: str = "resid_post",
        layers: Layers = None,
        at: Span = "all",
    ) -> Iterator[None]:
        """Apply a change of your own inside the `with` block, on the fast path.

        Args:
            function: `function(x, layer)` returns the new activations. `x` is a float32 copy, `[pos, d_model]` or
                `[pos, head, d_head]`. Its rows come from many prompts, so treat each independently.
            site: Where it acts.
            layers: By default all.
            at: The span that is edited.
        """
        site, layers = parse_site(site, layers)
        edit = users_edit(function, site, self.layers(site, layers))
        self.require_editable(site)
        with self._editing(edit, at):
            yield

    @contextmanager
    def _editing(self, edit: Edit, at: Span) -> Iterator[None]:
        before = self.steering
        self.steering = Steering((*before.edits, edit), (*before.spans, names(at)))
        try:
            with steered_hooks(self.engine, edit, names(at)):
                yield
        finally:
            self.steering = before
