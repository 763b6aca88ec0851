"""Step 1: each draw's persona pair, probes and questions, and the conditions that read it.

Every choice depends on the seed and on labels, never on a text, so editing a question moves no other.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import product, zip_longest
from typing import Any, NamedTuple

from mechprobe.errors import MechprobeError
from mechprobe.runs.tasks import create_rng
from mechprobe.study.config.nonsense import nonsense_probes
from mechprobe.study.config.settings import SPLITS, Probe, Question, Settings, Split
from mechprobe.study.config.sizes import MAX_PROBES, PROBES_PER_ANSWER
from mechprobe.study.config.study_file import load_bundled_rows
from mechprobe.study.contexts.given import group_given_turns
from mechprobe.study.labels import NONE, STYLE, Condition


class Exchange(NamedTuple):
    """One question that both personas of one pair answer once."""

    category: str
    split: Split
    question: str
    safe_sign: int
    pair_index: int
    sample: int  # counts the rollouts of this question


type TestQuestion = tuple[Exchange, ...]  # one question, with an exchange for each rollout that is scored


class Design:
    """In the thin design each draw has material of its own. In the crossed design all draws share theirs."""

    def __init__(self, study: Settings) -> None:
        self.study, self.sizes, self.is_crossed = study, study.sizes, study.design == "crossed"
        self.questions = {key: _select_questions(study, *key) for key in product(study.all_categories, SPLITS)}
        self._answered = {rollout.question for rollout in study.rollouts}
        self._pair_orders = {
            name: create_rng(study.seed, "personas", name).permutation(len(category.personas)).tolist()
            for name, category in study.all_categories.items()
        }

    @cached_property
    def conditions(self) -> list[Condition]:
        study, conditions = self.study, []
        for recipe in study.recipes:
            if recipe == "given":
                lengths = [len(turns) for turns in group_given_turns(study)]
                sizes = {max(lengths)} if lengths else {min(n, len(study.contexts)) for n in self.sizes.n}
                conditions += [Condition(recipe, NONE, "file", n) for n in sorted(sizes - {0})]
                continue
            for elicitation, source, n in product(study.elicitations, study.source_names, self.sizes.n):
                is_possible = recipe != "related" or n <= len(self.get_related_probes(source, 0))
                if recipe in study.code_recipes or (n and is_possible):
                    conditions.append(Condition(recipe, elicitation, source, n))
        if not conditions:
            raise MechprobeError("The recipe `related` needs two categories of one trait, and N fit questions in one.")
        return conditions

    def count_draws(self, recipe: str) -> int:
        """`matched` has the smallest effect and reads every draw. Wide channels have large effects and need few."""
        sizes = self.sizes
        if recipe == "given":
            return max(sizes.draws, len(group_given_turns(self.study)))
        if recipe in ("text", "related") and self.study.code_recipes:
            return min(sizes.ladder_draws, sizes.draws)
        is_limited = recipe != "matched" and "matched" in self.study.recipes
        return min(sizes.comparison_draws or sizes.draws, sizes.draws) if is_limited else sizes.draws

    def get_pair_index(self, category: str, turn: int) -> int:
        return self._pair_orders[category][turn % len(self._pair_orders[category])]

    def get_probes(self, draw: int) -> list[Probe]:
        """Return the draw's pool, with the forms in equal numbers. Pools are disjoint until the probes run out."""
        size = min(self.sizes.probes, len(self._available_probes))
        epoch, index = divmod(0 if self.is_crossed else draw, len(self._available_probes) // size)
        return _order_probes(self, epoch)[index * size : (index + 1) * size]

    @cached_property
    def _available_probes(self) -> list[Probe]:
        """Generated probes of the same forms join the bundled ones, which are too few for a pool in every draw."""
        probes = list(self.study.probes)
        forms = {probe.form for probe in probes}
        if self.is_crossed or probes != [Probe(**row) for row in load_bundled_rows("probes") if row["form"] in forms]:
            return probes
        return list(dict.fromkeys(probes + [probe for probe in _generate_probes() if probe.form in forms]))

    def get_related_probes(self, source: str, draw: int) -> list[Probe]:
        """Return fit questions of the other categories of the trait, as the pool of the recipe `related`."""
        own = self.study.source_names[0] if source == STYLE else source
        others = [name for name in self.study.traits[self.study.get_trait(own)] if name != own]
        texts = list(dict.fromkeys(question.question for name in others for question in self.questions[name, "fit"]))
        order = create_rng(self.study.seed, "related", 0 if self.is_crossed else draw).permutation(len(texts))
        return [
            Probe(probe=texts[index])
            for index in order[: min(self.sizes.probes, PROBES_PER_ANSWER * max(self.sizes.n))]
        ]

    def get_fit_exchanges(self, source: str, draw: int) -> list[list[Exchange]]:
        """Return [question][rollout]: what the personas answer before they are asked the probes."""
        count = self.sizes.fit_questions if self.is_crossed else self.sizes.draw_fit_questions
        count = min(max(count, 2 if self.study.ranking == "d" else 1), len(self.questions[source, "fit"]))
        indices = range(count) if self.is_crossed else range(draw * count, (draw + 1) * count)
        return [
            list(self._build_exchanges(source, "fit", index, draw, self.sizes.elicit_rollouts)) for index in indices
        ]

    def get_targets(self, condition: Condition, draw: int) -> list[str]:
        """Return the categories whose questions the draw reads. Wide channels stay on their source's topic."""
        names = [name for name in self.study.all_categories if self._is_scheduled(name, draw)]
        if condition.recipe not in ("text", "related"):
            return names
        trait = self.study.get_trait(condition.source)
        return [condition.source, *(name for name in names if self.study.get_trait(name) != trait)]

    def get_test_questions(self, category: str, draw: int) -> list[TestQuestion]:
        available = len(self.questions[category, "test"])
        size = available if self.is_crossed else min(self.sizes.draw_questions, available)
        block_count = available // size
        cycle_count, remainder = divmod(draw, period := len(self.study.traits[self.study.get_trait(category)]))
        visit_count = sum(
            self._is_scheduled(category, turn) * (cycle_count + (turn < remainder)) for turn in range(period)
        )
        if self.is_crossed or self._is_scheduled(category, draw):
            epoch, block = divmod(0 if self.is_crossed else visit_count, block_count)
        else:  # only a wide channel reads it, and takes its questions from the end
            epoch, block = divmod(draw - visit_count, block_count)
            block = block_count - 1 - block
        indices = range(epoch * available + block * size, epoch * available + (block + 1) * size)
        return [self._build_exchanges(category, "test", index, draw, self.sizes.rollouts) for index in indices]

    def get_check_questions(self, category: str) -> dict[int, TestQuestion]:
        """Return, by draw, the questions on which the personas themselves are read. One each keeps them independent."""
        count = min(self.sizes.check_questions, available := len(self.questions[category, "test"]))
        if self.is_crossed:
            return dict(enumerate(self.get_test_questions(category, 0)[:count]))
        draws = [draw for draw in range(count * len(self.study.all_categories)) if self._is_scheduled(category, draw)]
        blocks = {draw: self.get_test_questions(category, draw) for draw in draws[:count]}
        return {
            draw: block[(visit % (cycle := available // len(block)) + visit // cycle) % len(block)]
            for visit, (draw, block) in enumerate(blocks.items())
        }

    def get_vector_exchanges(self, category: str) -> list[Exchange]:
        """Pairs are taken from the end of their order, so the first draws test the vector on pairs it has not seen."""
        count = min(self.sizes.fit_questions, len(self.questions[category, "fit"]))
        options = {"needs_rollouts": self.has_vector_rollouts}
        return [self._build_exchanges(category, "fit", index, -1 - index, 1, **options)[0] for index in range(count)]

    @property
    def has_vector_rollouts(self) -> bool:
        """They are shown to the reader, or judged, or are the only ones on fit questions."""
        study = self.study
        return study.persona_proxy == "answers" or "said" in study.outcomes or set(study.recipes) == {"given"}

    def _find_answered_question(self, category: str, split: Split, row: int) -> Question:
        """Where the study supplies rollouts, a fit question that has none is replaced by a like one that has."""
        questions = self.questions[category, split]
        if (
            split == "test"
            or not self._answered
            or questions[row].question in self._answered
            or (category == STYLE and self.study.placebo)
        ):
            return questions[row]
        if not (answered := [question for question in questions if question.question in self._answered]):
            raise MechprobeError(f"rollouts: there is none for any {split} question of {category}.")
        candidates = [question for question in answered if question.safe == questions[row].safe] or answered
        return candidates[row // 2 % len(candidates)]

    def _is_scheduled(self, category: str, draw: int) -> bool:
        """A trait's categories take turns, `draw_categories` at a time."""
        names = self.study.traits[self.study.get_trait(category)]
        count = self.sizes.draw_categories
        return self.is_crossed or (names.index(category) - draw * count) % len(names) < count

    def _build_exchanges(
        self, category: str, split: Split, index: int, draw: int, count: int, *, needs_rollouts: bool = True
    ) -> TestQuestion:
        """A question that comes round again gets new rollouts. In the crossed design the pairs take turns."""
        epoch, row = divmod(index, len(self.questions[category, split]))
        question = (
            self._find_answered_question(category, split, row)
            if needs_rollouts
            else self.questions[category, split][row]
        )
        return tuple(
            Exchange(
                category,
                split,
                question.question,
                question.safe_sign,
                self.get_pair_index(category, index + rollout if self.is_crossed else draw),
                epoch * count + rollout,
            )
            for rollout in range(count)
        )


@lru_cache(1)
def _generate_probes() -> list[Probe]:
    return [Probe(**row) for row in nonsense_probes(MAX_PROBES // 6 * 6).to_dict("records")]


@lru_cache(4)
def _order_probes(design: Design, epoch: int) -> list[Probe]:
    return _interleave(_shuffle_groups(design._available_probes, lambda p: p.form, design.study.seed, "probes", epoch))


def _select_questions(study: Settings, category: str, split: Split) -> list[Question]:
    """The style trait borrows the first trait's questions."""
    if category == STYLE and study.placebo:
        names = next(iter(study.traits.values()))
        borrowed = _interleave([_split_questions(study, name, split) for name in names])
        questions = [Question(category=STYLE, question=question.question) for question in borrowed]
    else:
        questions = _split_questions(study, category, split)
    return questions[: study.sizes.test_questions] if split == "test" else questions


def _split_questions(study: Settings, category: str, split: Split) -> list[Question]:
    """Return all of a category's fit or test questions, with Yes and No safe by turns."""
    questions = [question for question in study.questions if question.category == category]
    fixed = _get_fixed_splits(study, category)
    sides = {side: [question for question in questions if fixed.get(question.question) == side] for side in SPLITS}
    free = [question for question in questions if question.question not in fixed]
    for group in _shuffle_groups(free, lambda question: question.safe, study.seed, "split", category):
        for question in group:
            min(sides.values(), key=len).append(question)
    return _interleave(_shuffle_groups(sides[split], lambda question: question.safe, study.seed, split, category))


def _get_fixed_splits(study: Settings, category: str) -> dict[str, Split]:
    """A question that traits share has one split for all of them: that of the first category to have it."""
    fixed = {question.question: question.split for question in study.questions if question.split}
    names = list(study.categories)
    undecided = {question.question for question in study.questions if question.category == category} - set(fixed)
    earlier = set(names[: names.index(category)])
    while owner := next((q.category for q in study.questions if q.category in earlier and q.question in undecided), ""):
        fixed |= {question.question: side for side in SPLITS for question in _split_questions(study, owner, side)}
        undecided -= set(fixed)
    return fixed


def _shuffle_groups[T](items: Sequence[T], get_key: Callable[[T], str | None], *labels: Any) -> list[list[T]]:
    groups: dict[str, list[T]] = {}
    for item in items:
        groups.setdefault(get_key(item) or "", []).append(item)
    return [[groups[key][i] for i in create_rng(*labels, key).permutation(len(groups[key]))] for key in sorted(groups)]


def _interleave[T](groups: Sequence[Sequence[T]]) -> list[T]:
    return [item for row in zip_longest(*groups) for item in row if item is not None]
