"""`mp.contrast`: read two classes of prompts, and fit the direction between them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from mechprobe.engine import STREAM_SITES
from mechprobe.errors import MechprobeError
from mechprobe.text.prompts import Continuation, Prompt, Span, as_list, names
from mechprobe.toolkit.directions.direction import Direction
from mechprobe.toolkit.directions.fitting import Method, fit_direction
from mechprobe.toolkit.model import Model
from mechprobe.toolkit.readouts.readouts import Activations
from mechprobe.toolkit.sampling import Samples

type Responses = tuple[Sequence[Continuation], Sequence[Continuation]] | None


def contrast(
    model: Model,
    positive: Sequence[Prompt],
    negative: Sequence[Prompt],
    *,
    method: Method = "mean",
    site: str = "resid_post",
    at: Span | None = None,
    responses: Responses = None,
) -> Direction:
    """Fit the direction from `negative` to `positive` prompts, with a `[d_model]` vector for each layer.

    Args:
        model: From `mp.load`.
        positive: The prompts whose mean will project to +1.
        negative: Those whose mean will project to -1.
        method: `mean` for the difference of means, `logistic`, or `pca` on paired differences.
        site: Where activations are taken.
        at: The span to average over; by default the last token, or the response if there are any.
        responses: One list of continuations for each class, or two results of `generate`.
    """
    if site not in STREAM_SITES:
        raise MechprobeError(f"A direction lives at one of {', '.join(STREAM_SITES)}, not at {site!r}.")
    model.layers(site, range(model.n_layers))  # a direction has a vector for every layer
    first, second, readout = read_classes(model, positive, negative, responses, site=site, at=at)
    direction = fit_direction(first, second, method=method)
    if not direction.vectors.any():
        raise MechprobeError("The two classes have the same activations at every layer, so there is no direction.")
    return replace(direction, site=site, position=", ".join(map(str, names(readout.span)))).transfer(model)


def read_classes(
    model: Model, positive: Sequence[Prompt], negative: Sequence[Prompt], responses: Responses, **options: Any
) -> tuple[Tensor, Tensor, Activations]:
    """Each class's activations [prompt, layer, ...], averaged over any samples, and the readout that took them."""
    first, second = as_list(positive), as_list(negative)
    if isinstance(responses, Samples) and len(responses) == len(first) + len(second):
        responses = responses.select_prompts(slice(len(first))), responses.select_prompts(slice(len(first), None))
    if responses is not None and [len(side) for side in responses] != [len(first), len(second)]:
        raise MechprobeError(
            f"responses must be two lists, with {len(first)} responses for the positive prompts and {len(second)} for "
            "the negative ones, or one result of generate on the positive and then the negative prompts."
        )
    readouts = [Activations(responses=own, **options) for own in responses or (None, None)]
    results = model.read_together(
        [(side, {"states": own}) for side, own in zip((first, second), readouts, strict=True)]
    )
    states = [out["states"].nanmean(1) if "answer" in out.axes["states"] else out["states"] for out in results]
    if any(side.flatten(1).isnan().all(1).any() for side in states):
        raise MechprobeError("responses has a prompt whose samples are all empty, so it has no activations to average.")
    return states[0], states[1], readouts[0]
