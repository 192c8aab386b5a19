"""Describing an application's exception, whatever is in it."""

import traceback
from types import TracebackType

from handoff_mq.model.history import MAX_DETAIL
from handoff_mq.model.names import printable


def describe(error: BaseException) -> str:
    """For the record in the store: one line that says what happened, then the traceback."""
    summary = printable(traceback.format_exception_only(error)[0].strip(), 500)
    frames = error.__traceback__
    while frames and frames.tb_next and _is_ours(frames):
        frames = frames.tb_next
    trace = printable(
        "".join(traceback.format_exception(type(error), error, frames)), MAX_DETAIL - 700
    )
    return f"{summary}\n\n{trace}"


def _is_ours(frames: TracebackType) -> bool:
    return str(frames.tb_frame.f_globals.get("__name__")).startswith("handoff_mq.")


def locate(error: BaseException) -> str:
    """For logs and spans: where it was raised, but not its text, which may quote the state."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}"
