"""Tokens as a reader should see them. A token may hold only some of a character's bytes."""

import re
from collections.abc import Sequence

from circuitjax.models.tokenizer import Tokenizer

_BROKEN = "\N{REPLACEMENT CHARACTER}"
# GPT-2's vocabulary writes a printable byte as itself, and the others as the characters from 256.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 256)
}


def alone(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[str]:
    r"""Each token's text, with a byte that is no whole character written as `\xe6`."""
    return [each.decode(errors="backslashreplace") for each in _bytes(tokenizer, tokens)]


def in_context(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[str]:
    """Each of a text's tokens as the whole characters that it has a part in.

    >>> from circuitjax.models.tokenizer import byte_tokenizer
    >>> in_context(tokenizer := byte_tokenizer(), tokenizer.encode("a東"))
    ['a', '東', '東', '東']
    """
    pieces = _bytes(tokenizer, tokens)
    whole, start, texts = b"".join(pieces), 0, []

    def is_inside(at: int) -> bool:
        return 0 < at < len(whole) and whole[at] & 0xC0 == 0x80

    for piece in pieces:
        first, start = start, start + len(piece)
        last = start
        while is_inside(first):
            first -= 1
        while is_inside(last):
            last += 1
        try:
            texts.append(whole[first:last].decode())
        except UnicodeDecodeError:
            texts.append(piece.decode(errors="backslashreplace"))
    return texts


def _bytes(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[bytes]:
    def of(token: int, piece: str) -> bytes:
        spelling = (tokenizer.spelling(int(token)) or "") if _BROKEN in piece else ""
        if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):  # As SentencePiece has it.
            return bytes.fromhex(fallback[1])
        if spelling and {*spelling} <= _BYTES.keys():
            return bytes(map(_BYTES.__getitem__, spelling))
        return piece.encode()

    return list(map(of, tokens, tokenizer.pieces(tokens)))
