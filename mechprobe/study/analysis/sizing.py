"""How many draws a run needs for intervals of a given width."""

from math import ceil

import pandas as pd

from mechprobe.study.labels import HEADLINE_CLAIMS, MIN_DRAWS

_TARGET_FRACTION = 0.9  # of the requested width, since a run that only just reaches it does so mostly by luck
_MIN_GROWTH = 1.2
_MAX_GROWTH = 4  # in one step, as the noise of a small run is itself uncertain
_OTHER_CLAIMS = ("recipe_effect", "text_effect", "related_effect", "given_effect")


def get_widest_claim(claims: pd.DataFrame) -> pd.Series:
    """Return the first trait's widest headline claim; without codes, its widest claim on behaviour."""
    rows = claims[(claims.trait == claims.trait.iloc[0]) & claims.ci_low.notna()]
    headline = rows[rows.claim_id.isin(HEADLINE_CLAIMS)]
    rows = rows[rows.claim_id.isin(_OTHER_CLAIMS)] if headline.empty else headline
    return (
        rows.sort_values("half_width", na_position="last").iloc[-1]
        if len(rows)
        else pd.Series({"half_width": float("nan")})
    )


def choose_draw_count(
    history: list[pd.DataFrame], draw_count: int, within: float, max_draws: int
) -> tuple[int | None, str]:
    """Return the next number of draws, or None to stop, and the reason.

    Args:
        history: The table `claims` after each step so far. The last has `draw_count` draws.
        within: The half-width that every such interval should have, as a share of the personas' gap.
    """
    widest = get_widest_claim(history[-1])
    if pd.isna(widest.half_width):
        return None, "The personas themselves make no clear gap to take shares of. Raise sizes.check_questions."
    if draw_count < MIN_DRAWS:
        return MIN_DRAWS, "Too few draws for an interval."
    state = f"The widest headline interval is ±{widest.half_width:.2%} of the personas' gap"
    if widest.half_width <= within:
        return None, f"{state}, within the {within:.2%} asked for."
    if draw_count >= max_draws:
        return None, f"{state}, and {max_draws} draws are the most that are allowed."
    for earlier in map(get_widest_claim, history[:-1]):
        if earlier.draws * _MAX_GROWTH <= draw_count and widest.half_width > 0.75 * earlier.half_width:
            return None, f"{state}. Four times the draws did not narrow it: add test questions or probes."
    needed = ceil(widest.draws * (widest.half_width / within / _TARGET_FRACTION) ** 2)
    return min(max(needed, ceil(_MIN_GROWTH * draw_count)), _MAX_GROWTH * draw_count, max_draws), f"{state}."
