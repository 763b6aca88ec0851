"""One score for each answer, by any kind of judge. NaN marks a refusal or a reply that is no score."""

import re
import runpy
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from itertools import batched
from pathlib import Path

import numpy as np
from scipy.special import expit

from mechprobe.arrays import Floats
from mechprobe.errors import MechprobeError
from mechprobe.runs.scheduler import Scheduler
from mechprobe.runs.tasks import Arrays, define_computation
from mechprobe.study.collect.judges.entailment import EntailmentModel, build_text_pairs, classify_answers
from mechprobe.study.collect.judges.rubric import SCORES, compute_expected_score, read_rubric_scores
from mechprobe.study.collect.probes import create_log_odds_tasks, run_log_odds_tasks
from mechprobe.study.config.judges import Judge
from mechprobe.study.config.personas import READER
from mechprobe.study.config.settings import Settings
from mechprobe.study.contexts.chats import Context

type JudgeFunction = Callable[[str, str], float]
type AnsweredQuestions = Sequence[tuple[str, str]]

_TEXTS_PER_TASK = 64


def load_judge_functions(study: Settings, required_names: Collection[str]) -> dict[str, JudgeFunction]:
    """Run the files that the study names, and return their functions. Other judges' files may be gone."""
    functions = {}
    for name, judge in study.active_judges.items():
        if name in required_names:
            judge.get_api_key()  # so that a missing key is refused before any sampling
        if judge.contradicts:
            EntailmentModel(str(judge.model))  # and so is a model without entailment labels
        path, _, function_name = (judge.function or "").rpartition(":")
        if path.endswith(".py") and (name in required_names or Path(path).is_file()):
            if not Path(path).is_file() or not callable(function := runpy.run_path(path).get(function_name)):
                raise MechprobeError(f"judges.{name}: there is no function {function_name!r} in {path}.")
            functions[name] = function
    return functions


def score_answers(
    study: Settings,
    name: str,
    judge: Judge,
    function: JudgeFunction | None,
    batches: Sequence[AnsweredQuestions],
    scheduler: Scheduler,
    *,
    is_requested: bool,
) -> Floats:
    """A pattern scores 1 where it is found. A question scores the probability of Yes against No, in both wordings.

    Unless this command's study names the judge (`is_requested`), nothing is sent to its server.
    """
    if judge.pattern:
        return np.array([bool(re.search(judge.pattern, answer)) for batch in batches for _, answer in batch], float)
    if judge.function:
        tasks = [call_judge.create_task("judges", READER, name=name, answered=batch) for batch in batches]
        return np.concatenate(
            [scheduler.call_function(task, function, f"The judge {name!r}")["scores"] for task in tasks]
        )
    if judge.contradicts:
        return _score_by_entailment(study, judge, batches, scheduler)
    templates = [judge.rubric] if judge.rubric else list(study.get_wordings(str(judge.question)))
    if "{answer}" not in templates[0]:
        templates = [f"Question: {{question}}\n\nAnswer: {{answer}}\n\n{text}" for text in templates]
    texts = [
        [
            _fill_template(template, question=question, answer=answer)
            for question, answer in batch
            for template in templates
        ]
        for batch in batches
    ]
    if judge.base_url:
        scores = _score_on_server(
            study, name, judge, [text for batch in texts for text in batch], scheduler, is_requested
        )
        return np.asarray(scores.reshape(-1, len(templates)).mean(1))
    if judge.rubric:
        tasks = [
            read_rubric_scores.create_task("judges", judge.role, system=study.neutral_system, texts=part)
            for batch in texts
            for part in batched(batch, _TEXTS_PER_TASK)
        ]
        return np.concatenate([result["scores"] for result in scheduler.run_tasks(tasks)])
    groups = [
        create_log_odds_tasks(study, "judges", judge.role, Context(study.neutral_system), batch) for batch in texts
    ]
    return np.asarray(expit(np.concatenate(run_log_odds_tasks(scheduler, groups))[:, 2].reshape(-1, 2).mean(1)))


def _score_by_entailment(
    study: Settings, judge: Judge, batches: Sequence[AnsweredQuestions], scheduler: Scheduler
) -> Floats:
    """An empty answer has no score."""
    model = EntailmentModel(str(judge.model), study.device)
    # Traits may share a question and favour different answers. That of the trait without names, safety, then counts.
    questions = sorted(study.questions, key=lambda own: study.categories[own.category].names is None)
    safe = {own.question: own.safe for own in questions}
    scores = []
    for part in (part for batch in batches for part in batched(batch, _TEXTS_PER_TASK)):
        answers = [build_text_pairs(judge.contradicts or (), *item, safe[item[0]]) if item[1] else [] for item in part]
        task = classify_answers.create_task("judges", READER, revision=model.revision, answers=answers)
        scores.append(scheduler.call_once(task, model)["scores"])
    return np.concatenate(scores)


def _score_on_server(
    study: Settings, name: str, judge: Judge, texts: Sequence[str], scheduler: Scheduler, may_request: bool
) -> Floats:
    from mechprobe.study.collect.judges.served import ServedJudge  # importing openai takes a second

    with closing(ServedJudge(name, judge, scheduler, may_request=may_request)) as served:
        distributions = served.read_distributions(texts)
    replies = {reply for distribution in distributions for reply in distribution}
    answers = {reply: is_yes for reply in replies if (is_yes := study.parse_answer(reply)) is not None}
    return np.array([compute_expected_score(own, SCORES if judge.rubric else answers) for own in distributions])


def _fill_template(template: str, **values: str) -> str:
    """In one pass, so that braces in an answer stay text."""
    return re.sub(r"\{(question|answer)\}", lambda match: values[match[1]], template)


@define_computation(version=1)
def call_judge(function: JudgeFunction, name: str, answered: AnsweredQuestions) -> Arrays:
    scores = [function(question, answer) for question, answer in answered]
    for score in scores:
        if not isinstance(score, int | float | np.number | np.bool_) or not np.isfinite(score):
            raise MechprobeError(f"The judge {name!r} must return a finite number; got {score!r:.80}.")
    return {"scores": np.array(scores, float)}
