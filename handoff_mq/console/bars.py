"""A handoff's attempts and steps as bars on one time line, in percent of its length."""

from datetime import datetime
from typing import NamedTuple

from handoff_mq.admin.report import Report

_MOST_STEPS = 200
_THINNEST = 0.4


class Bar(NamedTuple):
    """One row of the time line."""

    label: str
    kind: str
    seconds: float
    x: float
    width: float
    is_step: bool


class Bars(NamedTuple):
    """The rows, how long the whole line is, and how many early steps are left out."""

    rows: list[Bar]
    seconds: float
    left_out: int


def bars(report: Report) -> Bars | None:
    if not (spans := report["spans"]):
        return None
    start, end = spans[0]["began"], spans[-1]["ended"]
    seconds = max((end - start).total_seconds(), 0.001)

    def bar(label: str, kind: str, began: datetime, ended: datetime, is_step: bool = False) -> Bar:
        length = max((ended - began).total_seconds(), 0)
        width = max(100 * length / seconds, _THINNEST)
        x = min(100 * (began - start).total_seconds() / seconds, 100 - width)
        return Bar(label, kind, length, round(x, 2), round(width, 2), is_step)

    steps = [s for s in report["execution"]["steps"] if "wait" not in s and s["began"] >= start]
    steps, left_out = sorted(steps[-_MOST_STEPS:], key=lambda s: s["began"]), steps[:-_MOST_STEPS]
    rows = []
    for span in spans:
        kind, outcome = span["kind"], span["outcome"].replace("_", " ")
        label = kind if outcome in ("", "running") else f"attempt: {outcome}"
        is_bad = span["outcome"] in ("failed", "dead", "lease_lost")
        rows.append(bar(label, "failed" if is_bad else kind, span["began"], span["ended"]))
        while kind == "running" and steps and steps[0]["began"] <= span["ended"]:
            step = steps.pop(0)
            ended = step["at"] if step["recorded"] or step["error"] else span["ended"]
            tone = "failed" if step["error"] else "step" if step["recorded"] else "unknown"
            rows.append(bar(step["name"], tone, step["began"], ended, is_step=True))
    return Bars(rows, seconds, len(left_out))
