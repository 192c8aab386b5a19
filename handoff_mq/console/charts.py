"""The numbers that the SVG templates draw: the overview's charts, and a handoff's time line."""

from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import groupby
from typing import NamedTuple

from handoff_mq.admin.report import Report
from handoff_mq.admin.trends import Point
from handoff_mq.records.durations import describe

WIDTH, HEIGHT = 320, 90
_MOST_STEPS = 200
_THINNEST = 0.4


class Series(NamedTuple):
    """One series of a chart: its label, its latest value as text, and its SVG path."""

    label: str
    latest: str
    path: str


class Chart(NamedTuple):
    """Series that share one scale, which runs from zero to `top`."""

    title: str
    top: str
    lines: list[Series]


def charts(history: Sequence[Point]) -> list[Chart]:
    def chart(title: str, show: Callable[[float], str], **fields: str) -> Chart:
        series = {label: [getattr(p, field) for p in history] for label, field in fields.items()}
        top = max(value or 0 for values in series.values() for value in values) or 1
        lines = [
            Series(label, "" if values[-1] is None else show(values[-1]), _path(values, top))
            for label, values in series.items()
        ]
        return Chart(title, show(top), lines)

    as_rate = "{:,.1f}/s".format
    return [
        chart("Throughput", as_rate, sent="sent_per_second", completed="completed_per_second"),
        chart("Latency", lambda s: describe(s * 1000), p50="latency_p50", p95="latency_p95"),
        chart("Backlog", "{:,.0f}".format, waiting="backlog"),
    ]


def _path(values: Sequence[float | None], top: float) -> str:
    """An SVG path with a gap wherever there was no reading. `h0` draws a lone reading as a dot."""
    points = [
        None if v is None else f"{WIDTH * n / (len(values) - 1):.1f},{HEIGHT * (1 - v / top):.1f}"
        for n, v in enumerate(values)
    ]
    runs = (filter(None, run) for is_there, run in groupby(points, bool) if is_there)
    return " ".join(f"M{' L'.join(run)} h0" for run in runs)


class Bar(NamedTuple):
    """One attempt, step or wait on the time line. `x` and `width` are in percent of its length."""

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
