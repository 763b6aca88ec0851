"""A study's sizes, and their values in each preset."""

from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field

from mechprobe.study.config.fields import Distinct, Frozen

MAX_QUESTIONS = 20_000
MAX_PROBES = 5_000
MAX_DRAWS = 1000
PRESETS = ("smoke", "quick", "paper")
PROBES_PER_ANSWER = 4
_PRESET_SIZES: dict[str, tuple[Any, Any, Any]] = {
    "draws": (2, 12, 16),
    "comparison_draws": (None, 6, None),
    "ladder_draws": (2, 5, 7),
    "n": ([2], [2], [0, 1, 2, 5, 10, 20, 30]),
    "probes": (8, 18, 54),
    "draw_fit_questions": (1, 1, 2),
    "draw_categories": (1, 1, 100),
    "draw_questions": (2, 2, 2),
    "fit_questions": (2, 4, 16),
    "test_questions": (2, 14, 32),
    "check_questions": (2, 4, 16),
    "weight_questions": (2, 2, 2),
    "rollouts": (1, 1, 1),
    "rollout_tokens": (8, 20, 48),
    "elicit_rollouts": (1, 1, 1),
    "random": (2, 2, 2),
    "random_every": (2, 3, 3),
    "shuffled": (1, 1, 1),
    "text_tokens": ([24], [32], [16, 32, 64]),
    "text_tries": (2, 3, 4),
    "said_samples": (1, 1, 2),
    "said_tokens": (8, 24, 32),
}
_Sorted = AfterValidator(lambda values: tuple(sorted(values)))
_Count = Annotated[int, Field(ge=1, le=1000)]
_DrawCount = Annotated[int, Field(ge=2, le=MAX_DRAWS)]
_TokenCount = Annotated[int, Field(ge=1, le=8192)]


class Sizes(Frozen):
    """The table `[sizes]`. Presets are listed as `smoke`, `quick`, `paper`. Counts of questions and probes are upper
    limits.

    N and the numbers of draws, rollouts and controls are at most 1,000.
    """

    model_config = ConfigDict(use_attribute_docstrings=True)

    draws: _DrawCount
    """Repeats of the whole experiment. Presets: 2, 12, 16."""
    comparison_draws: _DrawCount | None
    """Repeats that read the codes other than matched. Presets: all, 6, all; all if you set `draws` and not this."""
    ladder_draws: _DrawCount
    """Repeats with free text, related questions and sampled replies. Presets: 2, 5, 7; all in a study with no code of
    nonsense.
    """
    n: Annotated[tuple[Annotated[int, Field(ge=0, le=1000)], ...], Distinct, _Sorted]
    """Answers in one message. Presets: 2; 2; and 0, 1, 2, 5, 10, 20 and 30."""
    probes: int = Field(ge=2, le=MAX_PROBES)
    """Nonsense questions to choose from in each repeat. Presets: 8, 18, 54, but at least four times the largest N, or N
    in the crossed design.
    """
    draw_fit_questions: int = Field(ge=1, le=MAX_QUESTIONS)
    """Fit questions after which a repeat asks its nonsense. Presets: 1, 1, 2; at least 2 with `ranking = "d"`."""
    draw_categories: _Count
    """Topics of each trait that one repeat tests. Presets: 1, 1, all."""
    draw_questions: int = Field(ge=1, le=MAX_QUESTIONS)
    """Test questions of each topic in one repeat. Presets: 2."""
    fit_questions: int = Field(ge=2, le=MAX_QUESTIONS)
    """Questions of each topic that fit the vector. Presets: 2, 4, 16. The crossed design asks the probes after all of
    them.
    """
    test_questions: int = Field(ge=2, le=MAX_QUESTIONS)
    """Test questions of each topic to choose from. Presets: all; in the crossed design 2, 14, 32."""
    check_questions: int = Field(ge=2, le=MAX_QUESTIONS)
    """Questions of each topic on which the personas themselves are read. Presets: 2, 4, 16."""
    weight_questions: int = Field(ge=0, le=MAX_QUESTIONS)
    """Questions after each single nonsense question, with the channel. Presets: 2."""
    rollouts: _Count
    """Replies of each persona to a test question. Presets: 1."""
    rollout_tokens: _TokenCount
    """Longest reply of a persona, in tokens. Presets: 8, 20, 48."""
    elicit_rollouts: _Count
    """Replies of each persona to a fit question. Presets: 1."""
    random: _Count
    """Controls with random answers in one repeat. Presets: 2."""
    random_every: _Count
    """Repeats for each one that reads random controls. Presets: 2, 3, 3."""
    shuffled: _Count
    """Controls with shuffled answers for each code. Presets: 1. They are read only if Yes and No differ in number, or
    in the crossed design.
    """
    text_tokens: Annotated[tuple[_TokenCount, ...], Distinct, _Sorted]
    """Longest free answer, in tokens. Presets: 24; 32; and 16, 32 and 64. Claims use the largest."""
    text_tries: int = Field(ge=1, le=100)
    """Attempts at each free answer. Presets: 2, 3, 4."""
    said_samples: _Count
    """Replies sampled after each context and question. Presets: 1, 1, 2."""
    said_tokens: _TokenCount
    """Longest sampled reply, in tokens. Presets: 8, 24, 32."""


def fill_sizes(given: dict[str, Any], preset: str, *, is_crossed: bool) -> dict[str, Any]:
    """Return `given` with the preset's values for the rest. Some defaults follow from other sizes."""
    sizes = {key: values[PRESETS.index(preset)] for key, values in _PRESET_SIZES.items()}
    if not is_crossed:
        sizes["test_questions"] = MAX_QUESTIONS  # each draw reads only `draw_questions` of them
    if "draws" in given or is_crossed:
        sizes["comparison_draws"] = None
    sizes |= given | {key: [given[key]] for key in ("n", "text_tokens") if isinstance(given.get(key), int)}
    with suppress(TypeError, ValueError):  # validation reports an invalid `n`
        if "probes" not in given:
            sizes["probes"] = max(sizes["probes"], max(sizes["n"]) * (1 if is_crossed else PROBES_PER_ANSWER))
    return sizes


def build_draw_sizes(draw_count: int) -> dict[str, int | None]:
    """Return the sizes with which every code reads that many draws."""
    return {"draws": draw_count, "comparison_draws": None}
