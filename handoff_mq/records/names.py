"""Names, keys, ids and tokens, and text that is safe to store."""

import hashlib
import random
import re
from uuid import UUID

from handoff_mq.concurrency.threads import at_fork
from handoff_mq.errors import ConfigError

Key = str | int | UUID

MAX_KEY_BYTES = 1024
MAX_INT_DIGITS = 4300
"""By default Python refuses to turn a longer `int` into text."""
_FIRST_HUGE_INT = 10**MAX_INT_DIGITS
CHANNEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}")
SERVICE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
HANDOFF_ID = re.compile(r"[0-9a-f]{32}")

_random = random.Random()
"""Our own, because applications seed the global one and forked children would share it."""
at_fork(after_in_child=_random.seed)


def check_name(name: str, what: str) -> str:
    if not isinstance(name, str) or not CHANNEL_NAME.fullmatch(name):
        raise ConfigError(
            f"a {what} name is 1 to 128 ASCII letters, digits and the marks _ . : -, "
            f"starting with a letter or digit, not {shown(name)}"
        )
    return name


def check_key(key: Key, what: str = "key") -> str:
    if isinstance(key, bool) or not isinstance(key, Key):
        raise ConfigError(f"a {what} must be a str, an int or a UUID, not {type(key).__name__}")
    if type(key) is not str and is_huge_int(key):
        raise ConfigError(f"a {what} takes 1 to {MAX_KEY_BYTES} bytes, and this is {shown(key)}")
    text = str.__str__(key) if isinstance(key, str) else str(key)
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise ConfigError(f"a {what} cannot hold a lone surrogate") from None
    if not 0 < size <= MAX_KEY_BYTES:
        raise ConfigError(f"a {what} takes 1 to {MAX_KEY_BYTES} bytes, and this one has {size:,}")
    return text


def check_id(text: str) -> str:
    """Forgives the capitals and dashes that an id picks up when it is taken for a UUID."""
    handoff_id = "" if is_huge_int(text) else str(text).strip().lower().replace("-", "")
    if not HANDOFF_ID.fullmatch(handoff_id):
        raise ConfigError(f"{shown(text, 80)} is not a handoff id, which is 32 hex digits")
    return handoff_id


def derive_id(*parts: str) -> str:
    """A handoff's id is `derive_id(channel, key)`. No channel name is empty or holds NUL."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def new_id() -> str:
    return f"{_random.getrandbits(128):032x}"


def new_token() -> int:
    """Random rather than counted, so a writer whose reply was lost can recognise its write."""
    return _random.getrandbits(62) + 1


def jitter(ms: float) -> int:
    return round(ms * _random.uniform(1.0, 1.25))


def is_huge_int(value: object) -> bool:
    return isinstance(value, int) and abs(value) >= _FIRST_HUGE_INT


def shown(value: object, limit: int = 200) -> str:
    """A caller's wrong argument, as an error's message may quote it."""
    if is_huge_int(value):
        return f"an int of more than {MAX_INT_DIGITS:,} digits"
    return printable(repr(value), limit)


def printable(text: str, limit: int) -> str:
    """Text that every store and encoder takes: no NUL or surrogates, both ends kept if cut."""
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]} [{len(text) - 2 * half:,} characters cut] {text[-half:]}"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
