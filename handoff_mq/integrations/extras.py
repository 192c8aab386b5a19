"""Says which extra to install, when an integration cannot import its library."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        error.add_note(f"This integration needs: pip install 'handoff-mq[{extra}]'")
        raise
