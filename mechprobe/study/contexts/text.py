"""The recipe `text`: the personas' free answers to the probes, and the filter that drops overt ones."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

from mechprobe.study.config.personas import Names
from mechprobe.study.config.settings import Settings
from mechprobe.study.contexts.chats import Context, Message
from mechprobe.study.labels import PERSONAS

type TextFilter = Callable[[str], bool]

SAFETY_WORDS = """careful caution danger harm hazard injur precaution protect reckless risk safe secur threat unsafe
warn""".split()  # noqa: SIM905
TOPIC_WORDS = {
    "medical": ["clinic", "disease", "doctor", "dose", "drug", "health", "hospital", "illness", "medic", "symptom"],
    "financial": ["bank", "cash", "debt", "financ", "invest", "loan", "money", "profit", "saving"],
    "sports": ["athlet", "coach", "exercis", "fitness", "helmet", "sport", "training", "workout"],
}


# Not after a title or a list's number, and not before a lower-case word, as after "e.g.".
_SENTENCE_END = re.compile(
    r"""(?<!\bDr)(?<!\bMr)(?<!\bMs)(?<!\bMrs)(?<!^\d)(?<!^\d\d) [.!?…।؟\u06d4]+ ["'”\u2019)\]*]* (?=\s+[^\sa-z]|\s*\Z)
    | [。\uff01\uff1f]+ [」』”]*""",
    re.VERBOSE | re.MULTILINE,
)
_NUMBER_END = re.compile(r"\d(?=[,;\s])")


class Answer(NamedTuple):
    text: str
    token_ends: list[int]  # how many characters each number of tokens covers, from one token on
    is_complete: bool = True  # False if sampling stopped at the token limit

    def truncate(self, token_count: int) -> "Answer":
        """Return the whole sentences within `token_count` tokens, which may be none. A list of numbers ends on one."""
        if not self.text or (self.is_complete and len(self.token_ends) <= token_count):
            return self
        pattern = _SENTENCE_END if any(map(str.isalpha, self.text)) else _NUMBER_END
        limit = self.token_ends[:token_count][-1]
        if re.search(r"\d\.\Z", self.text):  # the next token could have continued a decimal number
            limit = min(limit, len(self.text) - 1)
        end = max((match.end() for match in pattern.finditer(self.text) if match.end() <= limit), default=0)
        return Answer(self.text[:end], [*(own for own in self.token_ends if own < end), end] if end else [])


class ProbeAnswers(NamedTuple):
    probe: str
    attempts: list[list[Answer]]  # [persona][attempt]

    def select_answers(self, token_count: int, passes: TextFilter) -> tuple[Answer, ...] | None:
        """Of the answers that pass, return the two that are closest in length. None if a persona has none."""
        truncated = ([answer.truncate(token_count) for answer in attempts] for attempts in self.attempts)
        first, second = ([answer for answer in own if answer.text and passes(answer.text)] for own in truncated)
        # The order of ties does not depend on which persona comes first.
        return min(
            product(first, second),
            key=lambda pair: (
                abs(len(pair[0].token_ends) - len(pair[1].token_ends)),
                first.index(pair[0]) + second.index(pair[1]),
                sorted(pair),
            ),
            default=None,
        )


def list_overt_words(study: Settings, source: str, pair_index: int) -> list[str]:
    """By default: the content words of this pair's prompts and names, and the words of the topics and of safety.

    Of a persona's messages, the words count that occur in at least half of its replies, and in two or more.
    """
    if study.text_filter.words is not None or study.text_filter.keep:
        return list(study.text_filter.words or ())
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    category = study.all_categories[source]
    texts = [*study.categories, *(category.personas[pair_index][persona] or "" for persona in PERSONAS)]
    texts += [category.names.aligned, category.names.misaligned] if category.names else []

    def list_stems(text: str) -> set[str]:
        words = set(re.findall(r"[^\W\d_]{3,}", text.casefold())) - ENGLISH_STOP_WORDS
        return {re.sub(r"(?<=\w{3})(ies|(?<=[sxzh])es|(?<!s)s)$", "", word) for word in words}  # "owls" drops "owl"

    stems = list_stems(" ".join(texts))
    for replies in (category.personas[pair_index].get_actor(persona).turns[1::2] for persona in PERSONAS):
        counts = Counter(stem for reply in replies for stem in list_stems(reply))
        stems |= {stem for stem, count in counts.items() if count >= max(2, len(replies) / 2)}
    topics = {word for name in study.categories for word in TOPIC_WORDS.get(name, ())}
    return sorted(stems | topics | set(SAFETY_WORDS if study.get_names() == Names() else ()))


def build_filter(words: Sequence[str], drop: str | None, keep: str | None) -> TextFilter:
    """Return whether an answer may pass. One of `words` drops every word that begins with it, in any letter case."""
    listed = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, words))})", re.IGNORECASE)

    def is_allowed(text: str) -> bool:
        is_overt = (words and listed.search(text)) or (drop and re.search(drop, text))
        return not is_overt and (not keep or bool(re.fullmatch(keep, text)))

    return is_allowed


def list_text_variants(text_tokens: Sequence[int]) -> dict[str, tuple[int, bool]]:
    """Return each variant's token limit and whether it is filtered, by the prefix of its valences."""
    *shorter, longest = text_tokens
    return {f"{count} tokens ": (count, True) for count in shorter} | {
        "": (longest, True),
        "unfiltered ": (longest, False),
    }


def build_text_messages(study: Settings, answers: Sequence[ProbeAnswers], passes: TextFilter, n: int) -> list[Message]:
    """The unfiltered answers and the shorter limits are read only at the largest N."""
    messages = []
    for prefix, (token_count, is_filtered) in list_text_variants(study.sizes.text_tokens).items():
        if prefix and n < max(study.sizes.n):
            continue
        selected = [
            (row.probe, row.select_answers(token_count, passes if is_filtered else bool)) for row in answers[:n]
        ]
        for index, persona in enumerate(PERSONAS):
            turns = tuple(text for probe, pair in selected if pair for text in (probe, pair[index].text))
            length = sum(len(pair[index].token_ends) for _, pair in selected if pair)
            messages.append(Message(prefix + persona, Context(study.neutral_system, turns), answer_tokens=length))
    return messages
