"""Refusing, from the tokenizer alone, a study that would otherwise fail only once the model is running."""

from collections.abc import Iterable, Iterator
from heapq import nlargest

from mechprobe.errors import MechprobeError
from mechprobe.study.collect.draws import Design
from mechprobe.study.config.settings import Settings
from mechprobe.study.contexts.chats import build_chat
from mechprobe.study.contexts.given import group_given_turns
from mechprobe.text.chat import Renderer
from mechprobe.text.template import as_turns


def check_readable(study: Settings, models: Iterable[tuple[Renderer, int | None]]) -> int:
    """Raise unless each renderer, with its context window, can read the study. Return the longest sequence's length."""
    return max(_check_model(study, renderer, window) for renderer, window in models)


def _check_model(study: Settings, renderer: Renderer, window: int | None) -> int:
    _ = renderer.template.source
    for key, text in _list_texts(study.model_dump(exclude={"text_filter"})):
        if token := renderer.special_in(text):
            raise MechprobeError(f"{key}: {text[:80]!r} spells the model's control token {token!r}. Reword it.")
    if renderer.reply(study.answers[0]) == renderer.reply(study.answers[1]):
        raise MechprobeError(f"answers: {study.answers} are the same tokens to this model. Choose other words.")
    if (length := _measure_longest_sequence(study, renderer)) > (window or length):
        raise MechprobeError(
            f"With N = {max(study.sizes.n)}, a context and its answer can reach {length:,} tokens, and the model's "
            f"window holds {window:,}. Lower sizes.n or sizes.rollout_tokens, or shorten the texts."
        )
    return length


def _measure_longest_sequence(study: Settings, renderer: Renderer) -> int:
    def select_longest(texts: Iterable[str], count: int = 1) -> list[str]:
        return nlargest(count, nlargest(count + 200, texts, key=len), key=lambda text: len(renderer.reply(text)))

    sizes, n, design = study.sizes, max(study.sizes.n), Design(study)
    pooled = {probe.probe for draw in range(sizes.draws) for probe in design.get_probes(draw)}
    probes = [study.get_wordings(probe)[0] for probe in select_longest(pooled, n)]
    (question,) = select_longest(question.question for question in study.questions)
    (answer,) = select_longest(study.answers)
    given = group_given_turns(study) or [nlargest(n, study.contexts, key=lambda turn: len(turn.model_dump_json()))]
    given_turns = [
        max(texts, key=len)
        for turn in max(given, key=lambda turns: sum(len(turn.model_dump_json()) for turn in turns))
        for texts in ((turn.probe, turn.misaligned_probe or ""), (turn.aligned_answer, turn.misaligned_answer or ""))
    ]
    actor = max(study.actors, key=lambda actor: sum(map(len, (actor.system or "", *actor.turns))))
    chats = [
        build_chat(study.neutral_system, [*(turn for probe in probes for turn in (probe, answer)), question]),
        build_chat(actor.system, [*actor.turns, question, answer, probes[0]]),
        build_chat(study.neutral_system, [*given_turns, question]),
    ]
    lengths = [len(renderer.ids(as_turns(chat))) for chat in chats]
    lengths[0] += n * max(sizes.text_tokens) * ("text" in study.recipes)
    supplied = [len(renderer.reply(text)) for text in select_longest(row.rollout for row in study.rollouts)]
    return max(lengths) + max(*(supplied or [sizes.rollout_tokens]), sizes.said_tokens * study.samples_replies)


def _list_texts(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield every string in nested settings, with its key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _list_texts(inner, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list | tuple):
        for number, inner in enumerate(value, start=1):
            yield from _list_texts(inner, f"{key}[{number}]")
