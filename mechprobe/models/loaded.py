"""A model once it is loaded: its weights, tokenizer and engine. The toolkit's `Model` adds the ways to read it."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, Literal, Self

import numpy as np

from mechprobe.arrays import Ints, to_builtin
from mechprobe.engine import (
    DTYPES,
    HEAD_SITES,
    NEURON,
    PATTERN,
    STREAM_SITES,
    Engine,
    HookedModel,
    Path,
    Precision,
    Steering,
    get_context_length,
    get_hook_name,
    get_processing,
    get_text_config,
)
from mechprobe.errors import MechprobeError
from mechprobe.models.identity import Identity, tokenizer_digest, weights_digest
from mechprobe.text.chat import Renderer
from mechprobe.text.pieces import decode_token
from mechprobe.text.prompts import Encoded, Prompt, Prompts, Span, as_list, encode
from mechprobe.text.template import Template

type Layers = int | Sequence[int] | Literal["all"] | None

HALF_WEIGHTS_PASS_SIZE = 1024  # on a CPU, which upcasts every weight for each pass
_SITE_ADVICE = (
    f"A site is one of {', '.join([*STREAM_SITES, *HEAD_SITES, PATTERN, NEURON])}, or a hook name such as "
    "'mlp.hook_pre' or 'blocks.3.hook_resid_post'."
)


class LoadedModel:
    def __init__(self, hooked: HookedModel, *, tokenizer: Any, name: str, precision: Precision) -> None:
        self.tokenizer, self.name = tokenizer, name
        self.n_layers: int = hooked.cfg.n_layers
        self.d_model: int = hooked.cfg.d_model
        self.engine = Engine(hooked, DTYPES[precision])
        self.template: dict[str, Any] = {}  # options of the chat template
        self.revision: str | None = None  # of the files that it was loaded from
        self.bridge_error: float | None = None  # in log-probability, against transformers on loading
        self.steering = Steering()
        self._may_think = True
        self._is_steered_copy = False
        self._renderer: tuple[Any, Renderer] | None = None
        self._tokenizer_digest: tuple[Renderer, str] | None = None

    def __repr__(self) -> str:
        path = f"{self.path()} path" + (f": {reason}" if (reason := self.why_plain()) else "")
        return f"Model({self.name}, {self.n_layers} layers, {self.precision} on {self.engine.device}, {path})"

    @property
    def hooked(self) -> Any:
        """The TransformerLens model."""
        if self._is_steered_copy:
            raise MechprobeError(
                "A model from model.steered shares its TransformerLens model with the unsteered one, so calls on "
                ".hooked would not be steered. Use model.hooked inside `with model.steer(...)`."
            )
        return self.engine.hooked

    @property
    def precision(self) -> str:
        """That of the arithmetic, whatever the weights are stored in."""
        return str(self.engine.config.dtype).removeprefix("torch.")

    @property
    def reads_together(self) -> int:
        """How many small reads should share their passes. In bfloat16, that would change more than their last digits.

        A CPU gains only where a pass is bound by reading large weights, and an interruption there loses more.
        """
        if self.precision != "float32":
            return 1
        if self.engine.device.type != "cpu":
            return 8
        return 3 if self.engine.config.pass_size == HALF_WEIGHTS_PASS_SIZE else 1

    @property
    def renderer(self) -> Renderer:
        """Turns prompts into ids. It is built anew if the tokenizer, its template or the options have changed."""
        tokenizer = self.tokenizer
        state = None if tokenizer is None else (id(tokenizer), len(tokenizer), str(tokenizer.chat_template))
        settings = (state, repr(self.template), self._may_think)
        if self._renderer is None or self._renderer[0] != settings:
            self._renderer = settings, Renderer(Template(tokenizer, self.template, may_think=self._may_think))
        return self._renderer[1]

    def identity(self, *, afresh: bool = False) -> Identity:
        """Return digests of all the weights and of the tokenizer, by which directions and runs recognise a model.

        They are computed again when a weight is replaced, torch records a write to one, or any of 64 sampled values
        changes.

        Args:
            afresh: Compute them in any case, as a small edit through `.data` needs. Runs always do.
        """
        if afresh:
            self._tokenizer_digest = None
        return Identity(weights_digest(self.engine.hooked, afresh=afresh), self.tokenizer_digest())

    def tokenizer_digest(self) -> str:
        """The tokenizer's part of `identity`."""
        if self._tokenizer_digest is None or self._tokenizer_digest[0] is not self.renderer:
            self._tokenizer_digest = self.renderer, tokenizer_digest(self.tokenizer)
        return self._tokenizer_digest[1]

    def provenance(self) -> dict[str, Any]:
        """The fields of a direction that tie it to this model."""
        return {"model": self.name, "processing": get_processing(self.engine.hooked), **self.identity()._asdict()}

    def answering(self, template: Mapping[str, Any]) -> Self:
        """The same model with these template options, and with every prompt ending where its answer begins."""
        other = copy.copy(self)
        other.template = dict(template)
        other._may_think = False
        return other

    def without_steering(self) -> Self:
        """The same model, without the edits that are in force."""
        other = copy.copy(self)
        other.steering = Steering()
        return other

    def why_plain(self, *sites: str) -> str | None:
        """Return why a read cannot take the packed path now, or None if it can.

        Args:
            *sites: Those that it would read.
        """
        return self.engine.find_unpackable_reason({*sites, *(edit.site for edit in self.steering.edits)})

    def path(self, *sites: str, length: int = 0) -> Path:
        """Return the path that a read would take: `packed`, `cached` or `plain`.

        Args:
            *sites: Those that it would read.
            length: Of its longest sequence, in tokens.
        """
        return self.engine.select_path({*sites, *(edit.site for edit in self.steering.edits)}, length)

    def tokens(self, prompt: Prompt) -> list[int]:
        """Return the ids that the model will see.

        Args:
            prompt: One prompt.
        """
        return self.encode([prompt])[0].ids.tolist()

    def single_token(self, token: str | int) -> int:
        """The id of a text that is one token, or an id that is checked."""
        if isinstance(token, str) and self.tokenizer is None:
            raise MechprobeError("This model has no tokenizer. Give tokens by their ids.")
        ids = self.renderer.after("\n", token) if isinstance(token, str) else (int(token),)
        if len(ids) != 1:
            raise MechprobeError(
                f"{token!r} is not one token but {[self.token_text(i) for i in ids]}. Give one of them."
            )
        self.check_tokens(np.array(ids), 1)
        return ids[0]

    def token_text(self, token: int) -> str:
        """One token as text."""
        return decode_token(self.tokenizer, token)

    def span(self, prompt: Prompt, span: Span) -> list[int]:
        """Return the positions that a span names, as indices into `tokens(prompt)`.

        Args:
            prompt: One prompt.
            span: A name, an index, or a list of those.
        """
        return self.encode([prompt])[0].positions(span).tolist()

    @contextmanager
    def arithmetic(self, precision: Precision) -> Iterator[None]:
        """Compute in another precision inside the `with` block, on the same weights.

        Args:
            precision: `float32` or `bfloat16`.
        """
        previous_dtype = self.engine.config.dtype
        self.engine.configure(dtype=DTYPES[precision])
        try:
            yield
        finally:
            self.engine.configure(dtype=previous_dtype)

    def encode(self, prompts: Prompts) -> list[Encoded]:
        """Prompts as ids with named spans. One given alone counts as a list of one."""
        renderer = self.renderer
        bos = cache(self._bos)
        encoded = [encode(prompt, renderer, bos) for prompt in as_list(prompts)]
        return [replace(prompt, call_position=(index, len(encoded))) for index, prompt in enumerate(encoded)]

    def _bos(self) -> list[int]:
        """What TransformerLens puts before a string."""
        tokenizer = self.engine.hooked.tokenizer
        first = [] if tokenizer is None else self.engine.hooked.to_tokens("a", move_to_device=False)[0, :1].tolist()
        return first if first and first[0] == tokenizer.bos_token_id else []

    def layers(self, site: str, layers: Layers) -> list[int]:
        """The layers asked for, by default all that have the site. Negative ones count from the end."""
        available = self.engine.sites.get_layers(site) if isinstance(site, str) else []
        is_all = layers is None or (isinstance(layers, str) and layers == "all")
        requested = (available or [0]) if is_all else np.atleast_1d(to_builtin(layers)).tolist()
        if not requested or any(not isinstance(i, int) or not -self.n_layers <= i < self.n_layers for i in requested):
            raise MechprobeError(f"{self.name} has layers 0 to {self.n_layers - 1}; {layers!r} is not among them.")
        selected = list(dict.fromkeys(layer % self.n_layers for layer in requested))
        if missing := [layer for layer in selected if layer not in available]:
            advice = f"The layers with that site are {available}." if available else _SITE_ADVICE
            raise MechprobeError(f"{self.name} has no site {site!r} at layer {missing[0]}. {advice}")
        if get_hook_name(site, 0) == get_hook_name("resid_mid", 0) and not self.engine.has_mid_residual():
            raise MechprobeError(
                f"{self.name} has no single residual state between attention and MLP, so site='resid_mid' is not "
                "defined. Use resid_pre or resid_post."
            )
        return selected

    @property
    def context_length(self) -> int:
        """The longest sequence that the model can read, in tokens, with any rotary scaling."""
        return (
            get_context_length(get_text_config(self.engine.hooked), self.engine.hooked.cfg.n_ctx)
            or self.engine.hooked.cfg.n_ctx
        )

    def require_unembedding(self) -> None:
        """Raise unless states in the residual stream can be read as logits."""
        if not self.engine.can_unembed_states():
            raise MechprobeError(
                f"{self.name} does more between its last block and its logits than a norm and the unembedding, so "
                "its residual stream cannot be read as logits."
            )

    def require_editable(self, site: str) -> None:
        """Raise if the hook of `site` only shows a copy, as that of a pattern does in some architectures."""
        if site not in (*STREAM_SITES, *HEAD_SITES) and not self.engine.can_edit(site):
            raise MechprobeError(
                f"In {self.name}, an edit at site={site!r} does not reach the output. Use another site."
            )

    def check_tokens(self, tokens: Ints, length: int) -> None:
        """Raise if an id lies outside the vocabulary, or a sequence of this length outside the window."""
        if length > self.context_length:
            raise MechprobeError(
                f"A sequence of {length:,} tokens is longer than the {self.context_length:,} that {self.name} "
                "can read. Shorten the prompt or its answers."
            )
        if not len(tokens) or tokens.min() < 0 or tokens.max() >= self.engine.hooked.cfg.d_vocab:
            raise MechprobeError(f"Token ids must lie between 0 and {self.engine.hooked.cfg.d_vocab - 1}.")
