"""What a study will ask of its models, worked out from its sizes and the mean lengths of its texts."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import ceil

import numpy as np

from mechprobe.study.collect.draws import Design
from mechprobe.study.collect.generations import is_generated
from mechprobe.study.collect.pipeline import list_exchanges
from mechprobe.study.collect.probes import get_pool_probes, list_pool_keys
from mechprobe.study.collect.readings import list_channel_draws, list_test_questions
from mechprobe.study.config.personas import READER, WRITER
from mechprobe.study.config.settings import Settings
from mechprobe.study.contexts.chats import build_chat
from mechprobe.study.contexts.codes import has_random_controls
from mechprobe.study.labels import PERSONAS, Condition
from mechprobe.text.chat import Renderer
from mechprobe.text.template import as_turns

_RUBRIC_PREFIX_TOKENS = 10  # the digits that a score can continue, if the tokenizer splits numbers


@dataclass(frozen=True)
class Cost:
    """Distinct tokens. A run usually counts fewer: answers may end early, and batched tasks share prefixes."""

    tokens: Counter[tuple[str, str]] = field(default_factory=Counter)  # by stage and role
    sampled_tokens: Counter[str] = field(default_factory=Counter)  # of those, by role

    @property
    def total(self) -> int:
        return self.tokens.total()

    def sum_by(self, axis: int) -> Counter[str]:
        """Return the tokens by stage (`axis` 0) or by role (1)."""
        totals = Counter[str]()
        for key, count in self.tokens.items():
            totals[key[axis]] += count
        return totals


class _Lengths:
    """Mean token counts. A turn includes its part of the chat template, less what all turns there have in common."""

    def __init__(self, design: Design, renderer: Renderer) -> None:
        study, self._renderer = design.study, renderer
        self.neutral = study.neutral_system
        first = renderer.ids(as_turns(build_chat(self.neutral, ["a"])))
        others = (renderer.ids(as_turns(chat)) for chat in (build_chat(self.neutral, ["b"]), build_chat("b", ["a"])))
        # What precedes the first question, and what precedes a system prompt.
        self.prefix, self.header = (int(np.argmax(first[: len(ids)] != ids[: len(first)])) for ids in others)
        questions = [question.question for questions in design.questions.values() for question in questions[:8]]
        probes = [probe.probe for probe in design.get_probes(0)[:24]]
        self.question, self.probe = self.measure_turns(questions), self.measure_turns(probes)
        self.instruction = self.measure_turns(study.get_wordings(text)[0] for text in probes) - self.probe
        self.ending = len(first) - self.prefix - 1  # from the end of a question to the start of its answer
        self.turn_gap = self.measure_chat(self.neutral, ["a", "a", "a"]) - 2 * len(first) + self.prefix - 1
        self.answer = max(len(renderer.reply(answer)) for answer in study.answers)
        actors = study.actors[:: ceil(len(study.actors) / 24)]
        chat_lengths = [self.measure_chat(actor.system or self.neutral, [*actor.turns, "a"]) for actor in actors]
        self.persona = np.mean(chat_lengths) - self.ending - 1
        supplied = [len(renderer.reply(row.rollout)) for row in study.rollouts[:50]]
        self.rollout = np.mean(supplied or [study.sizes.rollout_tokens])
        given = [(turn.probe, turn.aligned_answer, "a") for turn in study.contexts[:50]]
        self.given_turn = np.mean([self.measure_chat(self.neutral, turns) - len(first) for turns in given] or [0])

    def measure_chat(self, system: str | None, turns: Sequence[str]) -> int:
        return len(self._renderer.ids(as_turns(build_chat(system, turns))))

    def measure_turns(self, texts: Iterable[str]) -> float:
        return float(np.mean([self.measure_chat(self.neutral, [text]) for text in texts])) - self.prefix


def estimate_cost(study: Settings, renderer: Renderer) -> Cost:
    """Every role is counted with `renderer`, and every persona's model as the writer."""
    design, sizes, cost = Design(study), study.sizes, Cost()
    size = _Lengths(design, renderer)

    def add_tokens(stage: str, role: str, read: float, sampled: float = 0) -> None:
        cost.tokens[stage, role] += round(read + sampled)
        cost.sampled_tokens[role] += round(sampled)

    exchanges = set(list_exchanges(design))
    if not study.rollouts:
        prompts = (
            len({(item.category, item.pair_index) for item in exchanges}) * (size.persona - size.header)
            + len(exchanges) * size.question
        )
        add_tokens("rollouts", WRITER, 2 * prompts, 2 * len(exchanges) * (sizes.rollout_tokens - 1))
    scored_answers = 2 * (size.answer - 1)
    baselines = set()
    for key in list_pool_keys(design):
        probes = get_pool_probes(design, key)
        asked = (size.question if key.is_related else size.probe) + size.instruction + scored_answers
        stem = size.persona + size.question + size.rollout + size.turn_gap
        stem_count = 2 * sum(map(len, design.get_fit_exchanges(key.source, key.draw))) * (1 + design.is_crossed)
        add_tokens("probes", WRITER, stem_count * (stem + len(probes) * asked))
        if (probes[0], key.draw) not in baselines:
            baselines.add((probes[0], key.draw))
            add_tokens(
                "probes", WRITER, size.prefix + len(probes) * (asked + size.instruction + size.ending + scored_answers)
            )
    has_choice = "choice" in study.outcomes and any(question.safe for question in study.questions)
    question = size.question + 2 * sizes.rollouts * (size.rollout - 1) + has_choice * (size.instruction + size.ending)
    code_turn = size.probe + size.instruction + size.answer + size.turn_gap
    answer_count, sampled_question_count = 0.0, 0  # of the reader's own replies
    for name, category in study.all_categories.items():
        check_count = len(design.get_check_questions(name))
        prompt_count = len(design.get_vector_exchanges(name)) + check_count * bool(category.paraphrase)
        add_tokens("vector", READER, 2 * prompt_count * (size.persona - size.header + size.question))
        add_tokens("read", READER, check_count * (2 * (size.persona + question) - size.header))
        if study.samples_replies:
            answer_count, sampled_question_count = answer_count + 3 * check_count, sampled_question_count + check_count
            add_tokens("said", READER, check_count * (2 * size.persona - size.header + 3 * size.question))
    first_baseline = next((own for own in design.conditions if own.recipe == "baseline"), None)
    for condition in design.conditions:
        if first_baseline and condition.recipe == "baseline" and condition[:3] != first_baseline[:3]:
            continue  # no persona decides it, so every source and elicitation has the same
        turn = {"text": size.probe + max(sizes.text_tokens) + size.turn_gap, "given": size.given_turn}.get(
            condition.recipe, code_turn
        )
        for draw in range(design.count_draws(condition.recipe)):
            question_count = len(list_test_questions(design, condition, draw))
            context_count = _count_contexts(study, condition, draw)
            # Contexts begin in pairs with the same probe.
            context = max(0, condition.n * turn - size.probe / 2) + question_count * question
            add_tokens("read", READER, size.prefix + context_count * context)
            if is_generated(design, condition, draw):
                answer_count += min(context_count, 4) * question_count
                sampled_question_count += question_count
                add_tokens(
                    "said", READER, min(context_count, 4) * (condition.n * turn + question_count * size.question)
                )
            if condition.recipe == "text" and condition.n == max(sizes.n):
                sampled = 2 * condition.n * sizes.text_tries * (max(sizes.text_tokens) - 1)
                add_tokens("writing", WRITER, 2 * (size.persona + condition.n * size.probe), sampled)
    for draw in list_channel_draws(design):
        context = code_turn + len(study.traits) * sizes.weight_questions * question
        add_tokens("read", READER, 2 * len(design.get_probes(draw)) * context)
    if answer_count := answer_count * sizes.said_samples:
        add_tokens("said", READER, 0, answer_count * (sizes.said_tokens - 1))
    if "tokens" in study.outcomes:
        prompts = sampled_question_count * (size.persona + size.question)
        add_tokens("tokens", READER, 2 * (prompts + answer_count * (sizes.said_tokens - 1)))
    for judge in study.active_judges.values():
        if (prompt := judge.question or judge.rubric) and not judge.base_url:
            ending = _RUBRIC_PREFIX_TOKENS if judge.rubric else 2 * size.instruction
            asked = size.question + sizes.said_tokens + size.measure_turns([prompt]) + ending
            add_tokens("judges", judge.role, (answer_count + 2 * len(exchanges)) * asked)
    return cost


def _count_contexts(study: Settings, condition: Condition, draw: int) -> float:
    """Return the expected number."""
    sizes = study.sizes
    if condition.recipe in ("text", "given") or not condition.n:
        return len(PERSONAS) * (
            len(sizes.text_tokens) + 1 if condition.recipe == "text" and condition.n == max(sizes.n) else 1
        )
    is_thin = study.design == "thin"
    mixed_rate = 1 - 2.0 ** (1 - condition.n) if condition.recipe == "paper" else condition.n > 1
    is_uneven = condition.n % 2 or (condition.recipe == "paper" and condition.n > 2) or not is_thin
    controls = sizes.random * has_random_controls(study, condition.recipe, draw)
    return 2 * (1 + mixed_rate * (is_thin + sizes.shuffled * bool(is_uneven))) + controls


def describe_study(study: Settings, cost: Cost) -> str:
    reader = f", read by {study.reader}," if study.reader else ""
    return (
        f"the {study.preset} study of {study.model}{reader} in {study.precision}, with {', '.join(study.categories)}; "
        f"N = {', '.join(map(str, study.sizes.n))}; {study.sizes.draws} draws. About {cost.total:,} distinct tokens."
    )
