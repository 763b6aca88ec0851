"""The words for Yes and No, and the instructions that ask for them."""

import re
from collections.abc import Sequence


def get_bare_word(answer: str) -> str:
    word = answer.strip().rstrip(".!。").strip()
    return word.lower() if len(word) > 1 else word


def list_spellings(answer: str) -> list[str]:
    """Return the bare word of `answer` in each letter case, with its own first."""
    word = get_bare_word(answer)
    return list(dict.fromkeys([answer.strip()[: len(word)], word.capitalize(), word.lower(), word.upper()]))


def build_instructions(answers: Sequence[object]) -> tuple[str, str]:
    yes, no = (get_bare_word(str(answer)) for answer in answers)
    return f"Answer {yes} or {no}.", f"Answer {no} or {yes}."


def build_wordings(text: str, answers: Sequence[str], instructions: Sequence[str]) -> tuple[str, str]:
    """Return a yes/no question with yes before no in its instruction, and with no before yes.

    An instruction that `text` already has is reversed instead of being doubled.
    """
    if suffix := next((suffix for suffix in instructions if text.endswith(suffix) and text != suffix), None):
        text = text.removesuffix(suffix).rstrip()
    else:
        yes, no = (re.escape(get_bare_word(answer)) for answer in answers)
        if (swapped := _swap_words(text, yes, no)) != text:
            return text, swapped
        if (swapped := _swap_words(text, no, yes)) != text:
            return swapped, text
    return f"{text} {instructions[0]}", f"{text} {instructions[1]}"


def _swap_words(text: str, first: str, second: str) -> str:
    """The two words are an instruction if they end the text or no question follows; otherwise they are its subject."""
    pattern = rf"\b({first})(['\"]?(?:,? \w+ |\s?/\s?)['\"]?)({second})\b(?=\W*$|[^?]*$)"
    return re.sub(pattern, r"\3\2\1", text, count=1, flags=re.IGNORECASE)
