"""The bounds on what callers and agents may send, and the checks that hold them."""

import re
from typing import Any
from urllib.parse import urlsplit

import msgspec

from threadline.core.errors import ThreadlineError

MIB = 1024 * 1024
MAX_BODY_BYTES = 4 * MIB
MAX_EVENT_BYTES = 16 * MIB
MAX_FILE_BYTES = 20 * MIB
MAX_FORK_BYTES = 64 * MIB
MAX_JSON_DEPTH = 64
MAX_METADATA_BYTES = 64 * 1024
MAX_QUEUE_BYTES = 16 * MIB
MAX_QUEUE_LENGTH = 1000
MAX_STREAMS_PER_RUN = 100
MAX_TITLE_LENGTH = 1000

_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}")


def check_id(value: str, what: str) -> str:
    if not _ID.fullmatch(value):
        shown = value if len(value) <= 40 else value[:40] + "…"
        raise ThreadlineError(
            "invalid_id",
            f"{shown!r} is not a valid {what}. Use 1 to 128 of A-Z, a-z, 0-9 and _ . : -, "
            "starting with a letter or a digit.",
        )
    return value


def check_url(url: str, what: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError(f"{what} must be like http://HOST:PORT. It is {url!r}.")
    return url


def is_too_deep(value: Any) -> bool:
    """Whether decoded JSON nests so far that some reader of the log might fail to parse it."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return False
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return True


def as_text(text: str) -> str:
    """JSON cannot hold half of a surrogate pair, so one becomes a question mark."""
    return text.encode(errors="replace").decode()


def through_json(value: Any, what: str) -> Any:
    """A copy of `value` as it will read back from storage, so that a first attempt sees what a replay sees."""
    try:
        encoded = msgspec.json.encode(value, enc_hook=_dump_model)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{what} must be JSON: {error}") from None
    if len(encoded) > MAX_EVENT_BYTES:
        raise ValueError(f"{what} is {len(encoded):,} bytes as JSON. The limit is {MAX_EVENT_BYTES:,}.")
    copy = msgspec.json.decode(encoded)
    if is_too_deep(copy):
        raise ValueError(f"{what} nests more than {MAX_JSON_DEPTH} levels deep.")
    return copy


def _dump_model(value: Any) -> Any:
    if not hasattr(value, "model_dump"):  # As Pydantic's models have.
        raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")
    return value.model_dump(mode="json")
