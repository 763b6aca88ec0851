"""One read: every readout from the same passes."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, chain

from torch import Tensor

from mechprobe.engine import Job, Path
from mechprobe.errors import NotFiniteError
from mechprobe.models.loaded import LoadedModel
from mechprobe.text.pieces import decode_pieces
from mechprobe.text.prompts import Encoded, get_groups
from mechprobe.toolkit.readouts.collector import Collector
from mechprobe.toolkit.readouts.readouts import Readout
from mechprobe.toolkit.readouts.request import Request, Resolved, longest_of, require_memory_for_readouts, resolve
from mechprobe.toolkit.readouts.results import Results


def read(
    model: LoadedModel, encoded: Sequence[Encoded], readouts: Mapping[str, Readout], *, plain: bool = False
) -> Results:
    return read_together(model, [(encoded, readouts)], plain=plain)[0]


def read_together(
    model: LoadedModel, reads: Sequence[tuple[Sequence[Encoded], Mapping[str, Readout]]], *, plain: bool = False
) -> list[Results]:
    """Several reads, each with prompts and readouts of its own, that share their passes."""
    prompts = [encoded for encoded, _ in reads]
    resolved = [resolve(model, *arguments) for arguments in reads]
    for of_read in resolved:
        require_memory_for_readouts(model, of_read, copies=2)
    sites = [reading.readout.site for of_read in resolved for reading in of_read.values()]
    path = "plain" if plain else model.path(*sites, length=max(map(longest_of, prompts, resolved)))
    request = Request(model, list(chain(*prompts)), path=path)
    firsts = accumulate(map(len, prompts), initial=0)
    points = [
        {name: request.points(reading, first) for name, reading in of_read.items()}
        for of_read, first in zip(resolved, firsts, strict=False)
    ]
    tree = request.tree()
    collectors = [
        {name: Collector.of_tree(reading, own_points[name], tree, reading.n_slots) for name, reading in of_read.items()}
        for of_read, own_points in zip(resolved, points, strict=True)
    ]
    tokens = model.engine.run(
        tree, Job(request.edits, [collector for of_read in collectors for collector in of_read.values()]), path
    )
    return [
        build_results(
            model,
            encoded,
            readings,
            {name: collector.stacked() for name, collector in own.items()},
            {prompt for collector in own.values() for prompt in collector.broken},
            path,
            tokens,
        )
        for encoded, readings, own in zip(prompts, resolved, collectors, strict=True)
    ]


def build_results(
    model: LoadedModel,
    encoded: Sequence[Encoded],
    resolved: Mapping[str, Resolved],
    sums: Mapping[str, Tensor],
    broken_prompts: set[int],
    path: Path,
    tokens: int,
) -> Results:
    """`sums` has each readout's [slot, layer, *value]. Raise if any prompt read values that are not finite."""
    tensors, axes = {}, {}
    for name, reading in resolved.items():
        tensors[name], axes[name] = reading.finish(sums[name])
    read = {name: reading.tokens_read(encoded) for name, reading in resolved.items() if reading.readout.per_token}
    results = Results(
        tensors,
        axes,
        path,
        tokens,
        tokens_read=read,
        groups=get_groups(encoded),
        decode=partial(decode_pieces, model.tokenizer),
    )
    if broken := sorted(broken_prompts):
        raise NotFiniteError(f"prompt {broken[0]}, {encoded[broken[0]].excerpt()}", broken, results)
    return results
