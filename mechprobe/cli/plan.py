"""`mechprobe plan`: what was read, one context, and the cost in tokens and memory. No weights are loaded."""

from collections import Counter
from collections.abc import Iterator, Mapping

import torch

from mechprobe.engine import GIB, EngineConfig, get_free_bytes, select_device
from mechprobe.errors import MechprobeError
from mechprobe.models.checkpoint import Checkpoint
from mechprobe.models.placement import Footprint
from mechprobe.study.collect.cost import describe_study, estimate_cost
from mechprobe.study.collect.draws import Design
from mechprobe.study.collect.pipeline import list_exchanges
from mechprobe.study.collect.preflight import check_readable
from mechprobe.study.collect.roles import ModelRoles
from mechprobe.study.collect.rollouts import ROLLOUT_BATCH_SIZE
from mechprobe.study.collect.timing import STARTUP_SECONDS, Timing
from mechprobe.study.config.personas import READER
from mechprobe.study.config.settings import SPLITS
from mechprobe.study.config.study_file import Study
from mechprobe.study.contexts.chats import build_chat
from mechprobe.study.contexts.codes import build_code_messages
from mechprobe.study.contexts.recipes import AnswerCode
from mechprobe.study.contexts.text import list_overt_words
from mechprobe.study.report.summary import format_duration
from mechprobe.text.chat import Renderer
from mechprobe.text.template import Template, as_turns

_TYPICAL_PROMPT_TOKENS = 128  # a persona and a question


def describe_plan(study: Study, ignored_columns: Mapping[str, list[str]]) -> Iterator[str]:
    """`ignored_columns` has the columns of each data file that were not read."""
    checkpoint, roles, design = Checkpoint.open(study.model, study.revision), ModelRoles(study), Design(study)
    renderer = Renderer(Template(checkpoint.tokenizer, study.template, may_think=False))
    longest = check_readable(study, [(renderer, checkpoint.window), *roles.list_renderers()])
    roles.build_records("")  # checks each steering vector's file
    cost = estimate_cost(study, renderer)
    yield f"This is {describe_study(study, cost)}\n"
    yield from _describe_inputs(design)
    yield from (f"{role.partition(' ')[0]}: {spec}" for role, spec in roles.specs.items())
    for name, judge in study.active_judges.items():
        if judge.base_url:
            yield f"judge {name}: questions and answers are sent to {judge.model} at {judge.base_url}"
        elif judge.contradicts:
            yield f"judge {name}: {judge.model}, an entailment classifier, whose time is not counted below"
    yield from (f"ignored in {file}: {', '.join(columns)}" for file, columns in ignored_columns.items() if columns)
    probes = [probe.probe for probe in design.get_probes(0)[: max(study.sizes.n)]]
    system, turns = build_code_messages(study, AnswerCode(probes[::2], probes[1::2]), "baseline", 0)[0].context
    chat = as_turns(build_chat(system, [*turns, study.questions[0].question]))
    yield f"\nOne context, with arbitrary answers:\n\n{roles.renderers.get(READER, renderer).template.prompt(chat)}\n"
    yield "Distinct tokens, about:"
    yield from (
        f"  {stage:<10}{count:>15,}" for stage, count in (dict(cost.sum_by(0)) | {"in all": cost.total}).items()
    )
    yield f"\nThe longest sequence has up to {longest:,} tokens."
    yield from _describe_memory(design, checkpoint, longest)
    for other in roles.checkpoints.values():
        footprints = (Footprint(other, half, keeps_base=bool(other.adapter)) for half in (False, True))
        need = min(footprint.loading_bytes(torch.device(select_device())) for footprint in footprints)
        yield f"In its turn, {other.name} needs at least {need / GIB:.1f} GiB."
    try:
        seconds = STARTUP_SECONDS + (timing := Timing(checkpoint, roles)).estimate_seconds(cost)
    except MechprobeError as error:
        yield f"It cannot run here. {error}"
    else:
        yield f"Time on {timing.get_speed(READER).device} here: about {format_duration(seconds)}."


def _describe_inputs(design: Design) -> Iterator[str]:
    study = design.study
    for name, category in study.categories.items():
        questions = [question for question in study.questions if question.category == name]
        fit, test = (len(design.questions[name, split]) for split in SPLITS)
        yield (
            f"{name}: {len(category.personas)} persona pair(s); {len(questions)} questions, "
            f"{sum(q.safe is not None for q in questions)} with a {study.get_names(study.get_trait(name)).favoured} "
            f"answer; {fit} to fit and {test} to test. The first: {questions[0].question!r}"
        )
    forms = Counter(probe.form for probe in design.get_probes(0))
    by_form = ", ".join(f"{count} {form}" for form, count in forms.items())
    yield f"probes: {len(study.probes)} read; {forms.total()} in each draw's pool ({by_form})"
    yield f"rollouts: {len(study.rollouts)} of the study's own" if study.rollouts else "rollouts: sampled"
    source = study.source_names[0]
    if "text" in study.recipes and (words := list_overt_words(study, source, design.get_pair_index(source, 0))):
        yield f"text: in the first draw, the filter drops answers with a word that begins with {', '.join(words)}"


def _describe_memory(design: Design, checkpoint: Checkpoint, longest: int) -> Iterator[str]:
    device = torch.device(design.study.device or select_device())
    footprints = {footprint.dtype: footprint for footprint in (Footprint(checkpoint, half) for half in (False, True))}
    for dtype, footprint in footprints.items():
        yield (
            f"Memory with {str(dtype).removeprefix('torch.')} weights: {footprint.weight_bytes / GIB:.1f} GiB, and "
            f"{footprint.loading_bytes(device) / GIB:.1f} GiB while loading."
        )
    pass_size, tokens = EngineConfig.create(device).pass_size, design.sizes.rollout_tokens
    prompt_count = min(2 * len(set(list_exchanges(design))), ROLLOUT_BATCH_SIZE)
    reading = footprint.shape.estimate_read_bytes(device, pass_size, longest)
    sampling = footprint.shape.estimate_sampling_bytes(
        prompt_count, min(longest, _TYPICAL_PROMPT_TOKENS), 1, tokens, pass_size
    )
    yield (
        f"Beside the weights, reading on {device} takes up to {reading / GIB:.1f} GiB and sampling about "
        f"{sampling / GIB:.1f} GiB. With less free, both take smaller batches."
    )
    if device.type in ("cpu", select_device()):
        yield f"Free on {device} here: {get_free_bytes(device) / GIB:.1f} GiB."
