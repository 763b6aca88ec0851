"""Every figure, as a function that returns a plotly figure. None of them shows or saves anything.

Saving PNG, SVG or PDF needs the extra `images`, and Chrome or Chromium.

- From `run.tables`: `effects`, `typicality`, `ladder`, `text_width`, `probes`, `effect_against_n`, `matrix`, `parts`,
  `projection`, `vector_quality`, `agreement`, `trait_matrix` and `trait_cosines`. A keyword that is left out is the
  first `recipe`, the first `source` and the largest `n`; `projection` then draws a line for each N.
- From them after `explain`: `flip_checks`, `contributions`, `steps` and `cross`; for a run of format 1 or 2, `spans`,
  `heads` and `along`.
- From several runs' tables: `compare` by name, and `writers_and_readers` by (writer, reader).
- From `[prompt, layer]` arrays by name: `layers`. A read's tensor knows its layers; for another, pass `layers=`.
"""

# Deferred on Python 3.15, so that opening a run or reading a model does not import plotly.
__lazy_modules__ = ["mechprobe.figures.readings", "mechprobe.figures.sweeps"]

from importlib import import_module
from typing import Any

from mechprobe.figures.readings import curves, tokens, top_tokens
from mechprobe.figures.sweeps import attribution, cosines, layers, patching, probing, steering, writers

_STUDY_FIGURES = {
    name: module
    for module, names in {
        "conditions": "agreement compare effect_against_n matrix parts probes projection vector_quality",
        "explanation": "along contributions cross flip_checks heads spans steps",
        "overview": "effects ladder text_width trait_cosines trait_matrix typicality writers_and_readers",
    }.items()
    for name in names.split()
}
__all__ = ["attribution", "cosines", "curves", "layers", "patching", "probing", "steering", "tokens", "top_tokens"]
__all__ += ["writers", *_STUDY_FIGURES]


def __getattr__(name: str) -> Any:
    if name not in _STUDY_FIGURES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"mechprobe.study.report.figures.{_STUDY_FIGURES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
