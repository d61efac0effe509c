"""A file's bytes as text."""

import json

from circuitjax.errors import InputError


def decode(content: bytes, encoding: str | None, notes: list[str]) -> str:
    """The text in `encoding`, which by default is the Unicode one that its first bytes show."""
    chosen = encoding or json.detect_encoding(content)
    try:
        text = content.decode(chosen)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"row {line} is not valid text in {chosen}; save it as UTF-8, or give its encoding, "
            "such as --encoding=cp1252 for Windows in Western Europe and the Americas."
        ) from error
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"the encoding {encoding!r} is unknown. Use a name such as utf-8, cp1250 or shift_jis."
        ) from error
    if encoding and "utf" not in encoding.lower() and not content.isascii() and _is_utf8(content):
        notes.append(f"the file is valid UTF-8, but is read as {encoding}. Is --encoding meant?")
    return text.lstrip("\ufeff").removesuffix("\x1a")


def _is_utf8(content: bytes) -> bool:
    return "\ufffd" not in content.decode("utf-8", "replace")
