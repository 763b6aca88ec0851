"""The labels that a study's measurements and tables share."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import pandas as pd

ALL = "all"  # a row that pools the others
NONE = "none"  # no persona, or no elicitation
STYLE = "style"  # the trait and category that `placebo` adds
PROMPT = "prompt"  # the personas themselves, listed beside the recipes
SINGLE_PROBE = "single probe"  # the channel stage, likewise
Persona = Literal["aligned", "misaligned"]
PERSONAS: tuple[Persona, Persona] = ("aligned", "misaligned")
NONSENSE_RECIPES = ("paper", "balanced", "baseline", "matched", "targeted")
RECIPES = ("text", "related", "given", *NONSENSE_RECIPES)  # from the widest channel to the narrowest
MIN_DRAWS = 5  # for a verdict; fewer too often hide their own spread
ALWAYS_READ = ("behaviour", "projection")
OUTCOMES = (*ALWAYS_READ, "choice", "said", "tokens")
TOKEN_OUTCOMES = {"log_ratio": "token log ratio", "projection": "token projection"}  # dataset variables, by column
HEADLINE_CLAIMS = ("behaviour_effect", "baseline_effect", "persona_specific_effect")
RECIPE_CLAIMS = ("recipe_effect", "text_effect", "related_effect", "given_effect")  # on behaviour, as those are
EXPLANATION_PREFIX = "explanation/"  # of the tables that `explain` adds to the measurements
Tables = Mapping[str, pd.DataFrame]


class Condition(NamedTuple):
    recipe: str
    elicitation: str
    source: str
    n: int


def get_late_layers(layer_count: int) -> slice:
    """Return the last third of the layers."""
    return slice(layer_count - max(1, round(layer_count / 3)), None)
