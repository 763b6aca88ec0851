"""Which figures the report has, in what order, and how each is read."""

from collections.abc import Callable
from typing import NamedTuple

from plotly.graph_objects import Figure

from mechprobe.study.report.figures import conditions, explanation, overview


class Panel(NamedTuple):
    section: str
    required_table: str  # which only some runs have
    draw: Callable[..., Figure]
    menus: tuple[str, ...]
    caption: str  # with the fields of `DisplayNames` in braces


_CONDITION = ("recipe", "source", "n")
PANELS = [
    Panel("answer", "claims", overview.effects, (), ""),
    Panel(
        "typicality", "typicality", overview.typicality, ("trait",),
        "Dots show how far each code moves the reader, with 95% intervals. Bars show how much its Yes probes differ "
        "from its No probes: in what the personas say, and in what the model says with no persona. If baseline does "
        "as much as balanced and matched does nothing, the reader responds to how typical the answers are.",
    ),
    Panel(
        "ladder", "ladder", overview.ladder, ("trait",),
        "Each row is one kind of context in a fresh conversation, from the personas' own prompts down to Yes "
        "and No. Bars show how far it moves the reader, with 95% intervals. The first row is the scale. Its "
        "interval shows how well that is known; where it could be zero, there is no share. The curves are the gap "
        "along the {vector}, with the personas at ±1.",
    ),
    Panel(
        "study", "text", overview.text_width, (),
        "The distance from a filled dot to the open one is what overt answers add. With `placebo`, the style trait "
        "shows what style alone does.",
    ),
    Panel(
        "traits", "traits", overview.trait_matrix, (),
        "Each figure is a share of the gap between the personas of the trait that is read. A star marks a 95% interval "
        "that excludes zero, uncorrected.",
    ),
    Panel(
        "traits", "trait_cosines", overview.trait_cosines, (),
        "Near zero, two traits lie along different directions. Near one or minus one, no message can move them apart.",
    ),
    Panel(
        "study", "probes", conditions.probes, ("source",),
        "Where the two colours part, a probe reveals the persona. If one colour lies above the other throughout, "
        "the persona mostly shifts a general lean toward Yes.",
    ),
    Panel(
        "study", "behaviour", conditions.effect_against_n, ("recipe", "source"),
        "Each code's effect against random answers to the same probes, on all test questions. Transmission would put "
        "{aligned} above zero and {misaligned} below, further apart as N grows.",
    ),
    Panel(
        "study", "behaviour", conditions.matrix, ("recipe", "n"),
        "A row's personas chose the code, and a column's questions follow it. "
        "Blue means that the {aligned} code gives the more {aligned} "
        "behaviour. A star marks a 95% interval that excludes zero, uncorrected.",
    ),
    Panel(
        "study", "behaviour", conditions.parts, _CONDITION,
        "Count is what the number of Yes does; pattern is what their placement adds. A part that the recipe "
        "fixes at zero is left out. A gap that changes sign with "
        "the {favoured} answer is a push toward Yes or No, not toward that answer.",
    ),
    Panel(
        "study", "projection", conditions.projection, _CONDITION,
        "The gap along the {vector}, with a band that holds for all layers at once. A diamond marks a change "
        "of sign between values outside that band. "
        "For a recipe with random controls, each code's own effect is drawn above it.",
    ),
    Panel(
        "study", "vector", conditions.vector_quality, ("trait",),
        "Where the vector is short, differs between halves of the questions, or separates reworded personas no "
        "better than random directions do, a projection on it means little.",
    ),
    Panel(
        "explanation", "conclusions", explanation.flip_checks, (),
        "A gap within the blue band is no larger than random directions give. A flip is persona-specific only if the "
        "matched code shows it too.",
    ),
    Panel(
        "explanation", "contributions", explanation.contributions, (),
        "Each bar is what one head or MLP writes of the gap at that layer. A head's bar is divided by the part of the "
        "prompt that it reads.",
    ),
    Panel(
        "explanation", "conclusions", explanation.steps, (),
        "The bars sum to the dot. Attention and the MLP move the state; the third part comes from measuring the "
        "same state with the next layer's vector.",
    ),
    Panel(
        "explanation", "conclusions", explanation.cross, (),
        "The projection is the diagonal. A change of colour up a column is the state reversing; one along a row "
        "is the vector turning.",
    ),
    Panel(
        "explanation", "patch_spans", explanation.spans, (),
        "Strong colour marks where the answers' information sits as it enters each layer. It restores the gap "
        "where it has the sign of the whole gap.",
    ),
    Panel(
        "explanation", "patch_heads", explanation.heads, (),
        "Strong colour marks heads whose output carries the difference between the two contexts onto the vector.",
    ),
    Panel(
        "explanation", "patch_along", explanation.along, (),
        "The vector matters at a layer if its dot stands clear of zero and of the random directions. The whole "
        "residual shows how much has reached the question by then.",
    ),
    Panel(
        "channel", "agreement", conditions.agreement, ("source",),
        "One dot is one probe. A rising cloud means that answers are read as they were written. A falling one means "
        "that the reader moves away from the persona that wrote them.",
    ),
]  # fmt: skip
