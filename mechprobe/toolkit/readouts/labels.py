"""Labels of a call's prompts, and the groups that its intervals are over."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from mechprobe.errors import MechprobeError

type Labels = pd.DataFrame | pd.Series | Mapping[str, Sequence[Any]] | None  # a row for each prompt
type Groups = str | Sequence[Any] | None  # a column of the labels, or a label for each prompt


def parse_labels(labels: Labels, prompt_count: int) -> pd.DataFrame | None:
    """Return a frame whose index counts the prompts."""
    if labels is None:
        return None
    if not isinstance(labels, pd.DataFrame | pd.Series | Mapping):
        raise MechprobeError(f"labels must be a DataFrame or a dict of columns; got {type(labels).__name__}.")
    try:
        frame = pd.DataFrame(labels).reset_index(drop=True).rename(columns=str)
    except ValueError as error:
        raise MechprobeError(f"labels must have columns of one length. {error}") from None
    if len(frame) != prompt_count or frame.columns.has_duplicates:
        raise MechprobeError(
            f"labels must have distinct columns and a row for each of the {prompt_count} prompts; got "
            f"{len(frame)} rows of {list(frame)}."
        )
    return frame


def select_groups(groups: Groups, labels: pd.DataFrame | None, default: Sequence[Any] | None) -> Any:
    """Return a label for each prompt, or None if each is its own group."""
    if not isinstance(groups, str):
        return default if groups is None else groups
    if labels is None or groups not in labels:
        raise MechprobeError(
            f"groups={groups!r} is not a column of labels=, which has {[] if labels is None else list(labels)}."
        )
    return labels[groups]
