"""Says what to install, when an integration cannot import its library."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        error.add_note(f"This integration needs: pip install 'handoff-mq[{extra}]'")
        is_absent = isinstance(error, ModuleNotFoundError) and "." not in (error.name or "")
        if not is_absent:  # an extra caps only the major version
            error.add_note(
                "If that changes nothing, the library is newer than this handoff-mq knows: "
                "upgrade handoff-mq, or install an earlier release of the library."
            )
        raise
