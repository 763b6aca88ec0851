"""Tokens as text. Decoding each token alone would drop leading spaces and split multi-byte characters."""

from collections.abc import Sequence
from typing import Any


def decode_continuation(tokenizer: Any, ids: Sequence[int], **options: Any) -> str:
    """Return the text that `ids` add after other text. SentencePiece strips the space from the start of a decoding."""
    anchor = tokenizer.encode("a", add_special_tokens=False)
    prefix, text = (
        tokenizer.decode(sequence, clean_up_tokenization_spaces=False, **options)
        for sequence in (anchor, [*anchor, *ids])
    )
    return str(text[len(prefix) :])


def decode_token(tokenizer: Any, token: int) -> str:
    """Return one token's text, with its leading space. Without a tokenizer, return its id."""
    return str(token) if tokenizer is None else decode_continuation(tokenizer, [token])


def decode_pieces(tokenizer: Any, ids: Sequence[int], *, starts_sequence: bool) -> list[str]:
    """Return one string for each token, which join to the text. A split character belongs to its last token."""
    if tokenizer is None:
        return list(map(str, ids))
    pieces: list[str] = []
    start = 0
    for stop in range(1, len(ids) + 1):
        if starts_sequence and start == 0:
            text = tokenizer.decode(ids[:stop], clean_up_tokenization_spaces=False)
        else:
            text = decode_continuation(tokenizer, ids[start:stop])
        is_incomplete = text.endswith("\N{REPLACEMENT CHARACTER}") and stop < len(ids)
        pieces.append("" if is_incomplete else text)
        start = start if is_incomplete else stop
    return pieces
