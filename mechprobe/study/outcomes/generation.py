"""Sampled answers: a persona's to a probe, and the reader's to a test question after a context."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise, starmap, takewhile
from typing import Any, NamedTuple

from mechprobe.runs.scheduler import Scheduler
from mechprobe.runs.tasks import Arrays, Task, decode_json, define_computation, encode_json
from mechprobe.study.config.settings import Settings
from mechprobe.study.contexts.chats import Context, build_chat
from mechprobe.study.contexts.text import Answer
from mechprobe.study.labels import get_late_layers
from mechprobe.study.outcomes.readouts import DirectionInput
from mechprobe.text.pieces import decode_pieces
from mechprobe.toolkit.model import Model
from mechprobe.toolkit.readouts.log_probs import LogProb
from mechprobe.toolkit.readouts.readouts import Projection
from mechprobe.toolkit.readouts.spread import PerToken
from mechprobe.toolkit.sampling import Samples

_BATCH_SIZE = 16


class SampleRequest(NamedTuple):
    role: str
    context: Context  # ends on the question
    stream: int  # answers with the same stream are sampled with the same random numbers


class Reply(NamedTuple):
    text: str
    ids: list[int]
    pieces: list[str]  # the text of each token
    projections: list[float]  # the late projection at each token, in the pass that sampled the next one


def build_sampling_options(study: Settings, max_tokens: int) -> dict[str, Any]:
    return {"max_tokens": max_tokens, "temperature": study.temperature, "top_p": study.top_p}


def sample_answers(
    study: Settings, scheduler: Scheduler, groups: Sequence[Sequence[SampleRequest]]
) -> list[list[list[Answer]]]:
    """Return the personas' free answers as [group][request][attempt]."""
    options = build_sampling_options(study, max(study.sizes.text_tokens)) | {"samples": study.sizes.text_tries}
    create_tasks = [partial(generate_answers.create_task, "writing", options=options)] * len(groups)
    return _run_sampling_tasks(scheduler, groups, create_tasks, Answer)


def sample_replies(
    study: Settings,
    scheduler: Scheduler,
    groups: Sequence[Sequence[SampleRequest]],
    directions: Sequence[DirectionInput],
) -> list[list[list[Reply]]]:
    """Return the reader's replies as [group][request][sample]. `directions` has one for each group."""
    options = build_sampling_options(study, study.sizes.said_tokens) | {"samples": study.sizes.said_samples}
    create_tasks = [partial(generate_replies.create_task, "said", options=options, direction=own) for own in directions]
    return _run_sampling_tasks(scheduler, groups, create_tasks, Reply)


def _run_sampling_tasks[T](
    scheduler: Scheduler,
    groups: Sequence[Sequence[SampleRequest]],
    create_tasks: Sequence[Callable[..., Task]],
    parse_sample: Callable[..., T],
) -> list[list[list[T]]]:
    """A group's requests to one model form one task."""
    tasks = {
        (index, role): create_task(role, requests=[own[1:] for own in group if own.role == role])
        for index, (group, create_task) in enumerate(zip(groups, create_tasks, strict=True))
        for role in dict.fromkeys(request.role for request in group)
    }
    results = zip(tasks, scheduler.run_tasks(list(tasks.values())), strict=True)
    rows = {key: iter(decode_json(result["samples"])) for key, result in results}
    return [
        [[parse_sample(*fields) for fields in next(rows[index, request.role])] for request in group]
        for index, group in enumerate(groups)
    ]


def _generate_batch(model: Model, batch: Sequence[Mapping[str, Any]], **options: Any) -> tuple[Samples, list[range]]:
    """Return the samples of all tasks, and each task's prompt indices in them."""
    contexts, streams = zip(*(request for inputs in batch for request in inputs["requests"]), strict=True)
    chats = [build_chat(*context) for context in contexts]
    offsets = accumulate((len(inputs["requests"]) for inputs in batch), initial=0)
    return model.generate(chats, streams=streams, **batch[0]["options"], **options), list(
        starmap(range, pairwise(offsets))
    )


@define_computation(version=2, batch_size=_BATCH_SIZE)
def generate_answers(model: Model, batch: Sequence[Mapping[str, Any]]) -> list[Arrays]:
    samples, task_rows = _generate_batch(model, batch)
    answers = [
        [_measure_answer(model, *sample) for sample in zip(texts, finished, strict=True)]
        for texts, finished in zip(samples.texts, samples.finished, strict=True)
    ]
    return [{"samples": encode_json([answers[row] for row in rows])} for rows in task_rows]


@define_computation(version=1, batch_size=_BATCH_SIZE)
def generate_replies(model: Model, batch: Sequence[Mapping[str, Any]]) -> list[Arrays]:
    layers = list(range(model.n_layers))[get_late_layers(model.n_layers)]
    readouts = {
        own.digest: PerToken(Projection(own.direction, at="response", layers=layers))
        for own in (inputs["direction"] for inputs in batch)
    }
    samples, task_rows = _generate_batch(model, batch, readouts=readouts)
    assert samples.results is not None

    def build_replies(row: int, digest: str) -> Iterator[Reply]:
        projections = samples.results[digest][row].mean(-1).reshape(len(samples[row]), -1).tolist()  # type: ignore[index]
        for text, ids, values in zip(samples[row], samples.ids[row], projections, strict=True):
            pieces = decode_pieces(model.tokenizer, ids, starts_sequence=True)
            yield Reply(clean_sample(model, text), ids, pieces, values[: len(ids)])

    return [
        {"samples": encode_json([list(build_replies(row, inputs["direction"].digest)) for row in rows])}
        for inputs, rows in zip(batch, task_rows, strict=True)
    ]


@define_computation(version=1, batch_size=lambda model: model.reads_together)
def read_token_log_probs(model: Model, batch: Sequence[Mapping[str, Any]]) -> list[Arrays]:
    """Return `log_probs` [reply, pos], padded with NaN, of the token ids in `replies` after `context`."""
    requests = [
        ([build_chat(*inputs["context"])], {"log_probs": PerToken(LogProb([inputs["replies"]]))}) for inputs in batch
    ]
    return [{"log_probs": output["log_probs"][0].numpy()} for output in model.read_together(requests)]


def clean_sample(model: Model, sample: str) -> str:
    """Text that spells a control token could not be shown to a model again, and counts as empty."""
    text = sample.replace("\0", "").strip()
    return "" if model.renderer.special_in(text) else text


def _measure_answer(model: Model, sample: str, is_complete: bool) -> Answer:
    if not (text := clean_sample(model, sample)):
        return Answer("", [])
    ids, ends = model.renderer.reply(text), []
    for count in range(1, len(ids)):
        prefix = model.renderer.tokenizer.decode(ids[:count], clean_up_tokenization_spaces=False).lstrip()
        ends.append(sum(takewhile(bool, map(str.__eq__, prefix, text))))
    return Answer(text, [*ends, len(text)], is_complete)
