"""Gradients of a readout with respect to activations."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.arrays import Ints
from mechprobe.engine import (
    PATTERN,
    ActivationCache,
    Job,
    Perturber,
    PrefixTree,
    parse_site,
    run_differentiable,
    select_gradient_path,
    to_cpu,
)
from mechprobe.errors import MechprobeError, NotFiniteError
from mechprobe.models.loaded import Layers, LoadedModel
from mechprobe.progress import Task
from mechprobe.text.prompts import Encoded, Prompts, Span
from mechprobe.toolkit.interventions.branches import iterate_groups_by_memory
from mechprobe.toolkit.interventions.grid import Alignment, align_span
from mechprobe.toolkit.readouts.collector import Collector, pad_to_shape
from mechprobe.toolkit.readouts.readouts import Readout
from mechprobe.toolkit.readouts.request import Request, Resolved, require_result_memory, resolve

_GRAPH_SIZE = 4  # what autograd holds for a token, relative to what a sweep's baseline holds


@dataclass(frozen=True)
class Gradients:
    """Some consecutive prompts' gradients. A row is one token in one of the alignments.

    Attributes:
        cell_indices: [row], as prompt * the number of alignments + alignment. Prompts count from `prompts.start`.
    """

    prompts: range
    cell_indices: Ints
    _nodes: Ints
    _source_nodes: Ints
    _gradients: Sequence[Mapping[str, ActivationCache]]  # by output and site
    _activations: Mapping[str, ActivationCache]

    def get_gradients(self, site: str, layer: int, output: int = 0) -> Tensor:
        return self._gradients[output][site].get_activations(layer, self._nodes).float()

    def get_differences(self, site: str, layer: int) -> Tensor:
        """Return each row's activation in the source minus that in the target."""
        source, target = (
            self._activations[site].get_activations(layer, own).float() for own in (self._source_nodes, self._nodes)
        )
        return source - target

    def sum_rows(self, values: Tensor, alignment_count: int) -> Tensor:
        """Return [prompt, alignment, ...] on the CPU, for `values` [row, ...]."""
        values = values.cpu()
        sums = values.new_zeros(len(self.prompts) * alignment_count, *values.shape[1:])
        return sums.index_add_(0, to_cpu(self.cell_indices), values).unflatten(0, (len(self.prompts), -1))


def compute_gradients(
    model: LoadedModel,
    prompts: Prompts,
    readout: Readout,
    *,
    site: str = "resid_post",
    layers: Layers = None,
    at: Span = "last",
) -> Float[Tensor, "prompt layer *site"]:
    """Return a readout's gradient with respect to activations: `[prompt, layer, d_model]`, or in another site's shape.

    Args:
        model: From `mp.load`.
        prompts: Any prompts.
        readout: One with a single number for each prompt.
        site: Of the activations.
        layers: By default all.
        at: The span to sum over. The sum says what adding one vector at all of its positions would do.
    """
    site, layers = parse_site(site, layers)
    encoded, selected = model.encode(prompts), model.layers(site, layers)
    reading = resolve(model, encoded, {"readout": readout})["readout"]
    require_one_number(model, reading)
    require_result_memory(2 * 4 * len(encoded) * len(selected) * model.d_model)
    parts = []
    for own in iterate_gradients(model, encoded, [], reading, {site: selected}, [align_span(encoded, encoded, at)]):
        sums = [own.sum_rows(own.get_gradients(site, layer), 1)[:, 0] for layer in selected]
        shape = [max(sizes) for sizes in zip(*(values.shape for values in sums), strict=True)]
        parts.append(torch.stack([pad_to_shape(values, shape) for values in sums], 1))
    return torch.cat(parts)


def require_one_number(model: LoadedModel, reading: Resolved) -> None:
    if reading.slots_per_prompt * len(reading.layers) * reading.readout.estimate_width(model, reading.layers[0]) != 1:
        raise _describe_wide_readout()


def _describe_wide_readout() -> MechprobeError:
    return MechprobeError(
        "The readout must have one number for each prompt, as LogOdds, TokenSetLogProb, LogProb with weights and one "
        "layer's Projection have."
    )


def iterate_gradients(
    model: LoadedModel,
    targets: Sequence[Encoded],
    sources: Sequence[Encoded],
    reading: Resolved,
    sites: Mapping[str, Sequence[int]],
    alignments: Sequence[Alignment],
) -> Iterator[Gradients]:
    """Differentiate `reading` on `targets`, with one output for each of its layers. `sources` may be empty.

    With sources, tokens whose activations equal the source's may have no row.
    """
    if any(weight.is_inference() for weight in model.engine.hooked.parameters()):
        raise MechprobeError("This call needs gradients. Load the model outside torch.inference_mode().")
    all_sites = {*sites, reading.readout.site, *(edit.site for edit in model.steering.edits)}
    if PATTERN in all_sites or any(site.endswith(("hook_pattern", "hook_attn_scores")) for site in sites):
        raise MechprobeError(
            "Gradients do not pass through attention patterns or scores. Use mp.patch with site='pattern'."
        )
    for site in sites:
        model.require_editable(site)
    with torch.inference_mode(False):
        path = select_gradient_path(model.engine, all_sites)
    graph_tokens = np.array(
        [
            len(prompt) - min(own.target[index].min(initial=len(prompt)) for own in alignments)
            for index, prompt in enumerate(targets)
        ]
    )
    np.add.at(graph_tokens, [term.prompt for term in reading.terms], [len(term.continuation) for term in reading.terms])
    sides = [targets, sources] if sources else [targets]
    with Task("differentiating", len(targets)) as task:
        for group in iterate_groups_by_memory(model, sides, {"readout": reading}, _GRAPH_SIZE * graph_tokens):
            task.step(len(group))
            request = Request(model, [side[index] for side in sides for index in group], path=path)
            with torch.inference_mode(False), model.engine.activate():
                gradients = _differentiate_group(request, group, reading.select(group), sites, alignments)
            yield gradients


def _differentiate_group(
    request: Request,
    group: range,
    reading: Resolved,
    sites: Mapping[str, Sequence[int]],
    alignments: Sequence[Alignment],
) -> Gradients:
    points, has_sources = request.points(reading), len(request.prompts) > len(group)
    prompt_indices = {sequence: key.prompt for key, sequence in request.sequences.items()}
    paired = request.pair_sequences(len(group)) if has_sources else {sequence: sequence for sequence in prompt_indices}
    unmarked = request.tree()
    rows = [unmarked.rows[unmarked.get_path(leaf)] for leaf in unmarked.leaves]
    # A mark is the prompt's number, so that prompts share no node whose gradient is needed.
    marks, located = [np.zeros((len(own), 2), np.int32) for own in rows], []
    for sequence, prompt in prompt_indices.items():
        lengths = len(request.prompts[prompt]), len(rows[sequence]), len(rows[paired[sequence]])
        spans = [alignment.locate_positions(group.start + prompt, *lengths) for alignment in alignments]
        last_position = max(positions.max(initial=0) for positions, _ in spans)
        path, source_path = (unmarked.get_path(unmarked.leaves[own]) for own in (sequence, paired[sequence]))
        for index, (positions, source_positions) in enumerate(spans):
            # At a node that the source shares, the difference is zero. The last is kept, so that a pass is made.
            is_needed = (path[positions] != source_path[source_positions]) | (positions == last_position)
            is_needed |= not has_sources
            marks[sequence][positions[is_needed]] = 1, prompt + 1
            cell = prompt * len(alignments) + index
            located.append((cell, sequence, positions[is_needed], source_positions[is_needed]))
    stems = [np.hstack([own, *[mark] * len(sites)]) for own, mark in zip(rows, marks, strict=True)]
    tree = PrefixTree.build(stems, [(index, stem[:0]) for index, stem in enumerate(stems)], share=request.shares)
    first_column = unmarked.rows.shape[1]
    tree.rows[:, first_column + 1 :: 2] = np.arange(len(tree))[:, None]  # the argument of each perturbing edit
    triples = [
        np.column_stack(
            np.broadcast_arrays(
                cell,
                tree.find_ancestors(tree.leaves[sequence], positions),
                tree.find_ancestors(tree.leaves[paired[sequence]], source_positions),
            )
        )
        for cell, sequence, positions, source_positions in located
    ]
    cell_indices, nodes, source_nodes = (all_triples := np.concatenate(triples))[
        np.unique(all_triples[:, :2], axis=0, return_index=True)[1]
    ].T  # a prompt's answers share its nodes
    if not len(nodes):
        raise MechprobeError("The span at= is empty in every prompt, so there is nothing to differentiate by.")

    def create_caches() -> dict[str, ActivationCache]:
        return {site: ActivationCache(site, layers, len(tree)) for site, layers in sites.items()}

    activations, gradients = create_caches(), [create_caches() for _ in reading.layers]
    perturber = Perturber(sites)
    collector = Collector.of_tree(reading, points, tree, reading.n_slots)

    def run_backward() -> None:
        for prompt in sorted(collector.broken):
            excerpt = request.prompts[prompt].excerpt()
            raise NotFiniteError(f"prompt {group.start + prompt}, {excerpt}", [group.start + prompt])
        _store_gradients(perturber, collector, gradients, activations if has_sources else {})

    job = Job([*request.edits, *perturber.create_edits()], [collector])
    caches = list(activations.values()) if has_sources else []
    is_perturbed = tree.rows[:, first_column] > 0
    run_differentiable(request.model.engine, tree, job, is_perturbed, request.path, caches, run_backward)
    return Gradients(group, cell_indices, nodes, source_nodes, gradients, activations)


def _store_gradients(
    perturber: Perturber,
    collector: Collector,
    gradients: Sequence[Mapping[str, ActivationCache]],
    activations: Mapping[str, ActivationCache],
) -> None:
    """Run a pass's backward passes, and leave `perturber` and `collector` empty for the next."""
    if any(sums[0].numel() != 1 for sums in collector.sums.values()):
        raise _describe_wide_readout()
    zeros = [perturbation.zero for perturbation in perturber.perturbations]
    for index, (layer, caches) in enumerate(zip(collector.layers, gradients, strict=True)):
        sums = collector.sums.get(layer)
        values: Sequence[Tensor] = [zero.detach() for zero in zeros]
        if sums is not None and sums.requires_grad:
            retains_graph = index < len(gradients) - 1
            values = torch.autograd.grad(sums.sum(), zeros, retain_graph=retains_graph, materialize_grads=True)
        for (site, own_layer, nodes, *_), value in zip(perturber.perturbations, values, strict=True):
            caches[site].store_activations(value, own_layer, nodes)
    for site, layer, nodes, x, _ in perturber.perturbations if activations else ():
        activations[site].store_activations(x, layer, nodes)
    perturber.perturbations.clear()
    collector.reset()
