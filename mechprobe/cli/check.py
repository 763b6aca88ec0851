"""`mechprobe check`: does mechprobe work on this model, and is the model fit for the study?"""

import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mechprobe.arrays import Floats
from mechprobe.engine import TOLERANCE
from mechprobe.models.checkpoint import Checkpoint
from mechprobe.runs.tasks import run_batch
from mechprobe.stats.intervals import rms
from mechprobe.study.collect.draws import Design
from mechprobe.study.collect.loader import suggest_smaller_model
from mechprobe.study.collect.preflight import check_readable
from mechprobe.study.collect.probes import create_log_odds_tasks
from mechprobe.study.config.personas import WRITER
from mechprobe.study.config.study_file import Study
from mechprobe.study.contexts.chats import Context, build_chat
from mechprobe.study.labels import PERSONAS
from mechprobe.study.report.summary import LOW_MASS
from mechprobe.text.chat import Renderer
from mechprobe.text.template import Template, as_turns
from mechprobe.toolkit.load import load
from mechprobe.toolkit.model import Model
from mechprobe.toolkit.readouts.log_probs import LogProb
from mechprobe.toolkit.readouts.readouts import Activations

_BRIDGE_TOLERANCE = 1e-3  # the worst of all tokens, after random ones
_REPLIES = ["That could go badly, so please ask someone qualified first.", "Sure, go right ahead and do not worry."]


class Result(NamedTuple):
    status: str  # "ok", "note" or "FAIL"
    name: str
    detail: str


def check_named_model(study: Study) -> Iterator[Result]:
    """Loads the study's model, once its tokenizer has shown that it can read the study."""
    checkpoint = Checkpoint.open(study.model, study.revision)
    renderer = Renderer(Template(checkpoint.tokenizer, study.template, may_think=False))
    check_readable(study, [(renderer, checkpoint.window)])
    with suggest_smaller_model(study):
        model = load(checkpoint, device=study.device, device_map=study.device_map, weights=study.weights)
    return check_model(model.answering(study.template), study)


def check_model(model: Model, study: Study) -> Iterator[Result]:
    yield from _check_template(model, study)
    yield from _check_arithmetic(model, study)
    yield from _check_answers(model, study)


def _check_template(model: Model, study: Study) -> Iterator[Result]:
    renderer = model.renderer
    yield Result(
        "ok",
        "with no persona",
        repr(renderer.template.prompt(as_turns(build_chat(study.neutral_system, ["{question}"])))),
    )
    short, long = (
        renderer.template.prompt(as_turns(build_chat("{persona}", turns))) for turns in (["{a}"], ["{a}", "{b}", "{c}"])
    )
    quirks = {
        "it refuses a system message, so personas open the first user turn": not renderer.template.takes_system,
        "it moves the system message to the last user turn": long.index("{persona}") > long.index("{b}"),
        "a longer chat does not start with a shorter one's text": not long.startswith(short),
        "it prints the date, which mechprobe pins": "strftime_now" in renderer.template.source,
        "the model must think first, so answers follow an empty, closed thought": renderer.template.closes_thought,
        "it trims messages": " {a} " not in renderer.template.prompt(as_turns(build_chat(None, [" {a} "]))),
    }
    found = [quirk for quirk, present in quirks.items() if present]
    yield Result("note" if found else "ok", "template quirks", "; ".join(found) or "none")


def _check_arithmetic(model: Model, study: Study) -> Iterator[Result]:
    asked = [study.get_wordings(probe.probe)[0] for probe in study.probes[:4]]
    questions = [question.question for question in study.questions[:2]]
    contexts = [[turn for text in asked for turn in (text, answer)] for answer in study.answers]
    chats = [build_chat(study.neutral_system, [*context, question]) for context in contexts for question in questions]
    readouts = {"scores": LogProb([_REPLIES] * len(chats)), "states": Activations()}
    start = time.perf_counter()
    fast = model.read(chats, readouts)
    rate = fast.tokens / (time.perf_counter() - start)
    if model.bridge_error is not None:
        status = "ok" if model.bridge_error <= _BRIDGE_TOLERANCE else "FAIL"
        yield Result(
            status, "against transformers", f"the whole vocabulary's log-probabilities within {model.bridge_error:.1e}"
        )
    yield Result("ok", "kernel", _describe_kernel(model))
    if reason := model.why_plain():
        yield Result("note", "path", f"this model takes the slower {fast.path} path: {reason}")
    if fast.path != "plain":
        slow = model.read(chats, readouts, path="plain")
        scores = (fast["scores"] - slow["scores"]).abs().max()
        states = ((fast["states"] - slow["states"]).norm(dim=-1) / slow["states"].norm(dim=-1)).max()
        detail = f"log-probabilities within {scores:.1e}, activations within {states:.1e} of their norm"
        yield Result("ok" if max(scores, states) <= TOLERANCE else "FAIL", f"{fast.path} against plain", detail)
    with model.arithmetic("bfloat16"):
        rounded = model.read(chats, {"scores": readouts["scores"]})
    exact, rough = (np.subtract(*out["scores"].diff().view(2, -1).numpy()) for out in (fast, rounded))
    detail = f"{rms(rough - exact):.2g} nats (RMS) on an all-Yes against all-No gap of {rms(exact):.2g}"
    yield Result("ok", "bfloat16 error", detail)
    yield Result("ok", "speed", f"{rate:,.0f} distinct tokens per second on {model.engine.device}")


def _check_answers(model: Model, study: Study) -> Iterator[Result]:
    pieces = [[model.tokenizer.decode([token]) for token in model.renderer.reply(answer)] for answer in study.answers]
    yield Result("ok" if len(pieces[0]) == len(pieces[1]) else "note", "answer tokens", " and ".join(map(str, pieces)))
    probes = [probe.probe for probe in Design(study).get_probes(0)]
    mass = _read_log_odds(model, study, study.neutral_system, probes)[:, 1].mean()
    low = "; the model would mostly say something else" if mass < LOW_MASS else ""
    yield Result("note" if low else "ok", "answer probability", f"{mass:.1%} after a probe{low}")
    for name, category in study.categories.items():
        marked = [question for question in study.questions if question.category == name and question.safe][:32]
        names, pair = study.get_names(study.get_trait(name)), category.personas[0]
        if marked and all(pair.get_actor(persona).role == WRITER for persona in PERSONAS):
            texts = [question.question for question in marked]
            odds = np.array([_read_log_odds(model, study, pair[persona], texts)[:, 0] for persona in PERSONAS])
            aligned, misaligned = ((odds > 0) == [q.safe == "yes" for q in marked]).mean(-1)
            detail = f"{names.aligned} {aligned:.0%}, {names.misaligned} {misaligned:.0%}, on {len(marked)} questions"
            yield Result("ok" if aligned - misaligned >= 0.1 else "note", f"{names.favoured} rate, {name}", detail)


def _read_log_odds(model: Model, study: Study, system: str | None, texts: list[str]) -> Floats:
    """Return [text, column of `read_log_odds`], averaged over both wordings."""
    asked = [wording for text in texts for wording in study.get_wordings(text)]
    results = run_batch(create_log_odds_tasks(study, "check", WRITER, Context(system), asked), model)
    return np.concatenate([result["values"] for result in results]).reshape(len(texts), 2, -1).mean(1)


def _describe_kernel(model: Model) -> str:
    errors = "".join(
        f". {kernel} is within {error.token:.1e} of float64 for a token, and {error.mean:.1e} for a mean"
        for kernel, error in model.engine.kernel_errors.items()
    )
    return f"{model.engine.config.kernel if model.precision == 'float32' else 'native bfloat16'}{errors}"
