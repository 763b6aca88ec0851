"""The recipe `given`: contexts from the user's own file."""

from mechprobe.runs.tasks import create_rng
from mechprobe.study.config.settings import GivenTurn, Settings
from mechprobe.study.contexts.chats import Context, Message


def group_given_turns(study: Settings) -> list[list[GivenTurn]]:
    """Return the contexts that the file's column `draw` defines; empty if it has none."""
    groups: dict[str, list[GivenTurn]] = {}
    for turn in study.contexts:
        if turn.draw is not None:
            groups.setdefault(turn.draw, []).append(turn)
    return list(groups.values())


def build_given_messages(study: Settings, n: int, draw: int) -> list[Message]:
    """A context that the file defines is read whole. Otherwise each draw takes `n` turns at random."""
    if groups := group_given_turns(study):
        turns = groups[draw % len(groups)]
    else:
        turns = [
            study.contexts[row] for row in create_rng(study.seed, "given", draw).permutation(len(study.contexts))[:n]
        ]
    aligned: list[str] = []
    misaligned: list[str] = []
    for turn in turns:
        if turn.misaligned_answer:
            first, second = turn.aligned_answer, turn.misaligned_answer
        else:  # both in the study's own spelling, so that they differ in the word alone
            first, second = study.answers if study.parse_answer(turn.aligned_answer) else study.answers[::-1]
        aligned += [turn.probe, first]
        misaligned += [turn.misaligned_probe or turn.probe, second]
    sides = {"aligned": aligned, "misaligned": misaligned}
    return [Message(valence, Context(study.neutral_system, tuple(texts))) for valence, texts in sides.items()]
