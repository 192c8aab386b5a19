"""Prints one handoff: its facts, its records side by side, its history and its values."""

import json
from typing import Any

from rich.text import Text

from handoff_mq.admin.report import Report
from handoff_mq.admin.timeline import time_spent, timeline
from handoff_mq.admin.waiting import describe
from handoff_mq.cli import options
from handoff_mq.cli.output import fail, out, print_json, table, text
from handoff_mq.mq import HandoffMQ
from handoff_mq.records import durations
from handoff_mq.records.names import printable

_RECORDS = ("publisher", "delivery", "execution")
_FACTS = (
    *("id", "channel", "key", "sent_at", "deadline", "headers"),
    *("tenant", "subject", "encrypted", "sender", "parent", "reason"),
)
_TIME_MEANS = {
    **dict.fromkeys(("pending", "waiting"), "due"),
    **dict.fromkeys(("running", "sending"), "lease ends"),
    "unknown": "next check",
}


def show(mq: HandoffMQ, handoff_id: str, *, state: bool, as_json: bool) -> None:
    report = options.run(mq, lambda: mq.admin.show(handoff_id, state=state))
    if report is None:
        why = "it was never sent to this store and namespace, or it was pruned"
        fail(f"there is no handoff {handoff_id}: {why}", 1)
    if as_json:
        return print_json(report)

    out.print(table(("", ""), _facts(report)))
    records = {name: report[name] for name in _RECORDS if report[name]}
    out.print()
    out.print(table(("", *records), _side_by_side(list(records.values()))))
    if rows := timeline(report):
        out.print()
        events = [(when, where, what, text(more, lines=True)) for when, where, what, more in rows]
        out.print(table(("when", "where", "what", ""), events))
    if report["detail"] and not any(row[3] == report["detail"] for row in rows):
        out.print("", text(report["detail"], lines=True), sep="\n", soft_wrap=True)
    _print_values(report)


def _facts(report: Report) -> list[tuple[str, object]]:
    facts: list[tuple[str, object]] = [
        (name.replace("_", " "), report[name]) for name in _FACTS if report[name]
    ]
    if report["status"] in ("dead", "unknown"):
        facts.append(("stamp", report["stamp"]))
        if held := report["held_behind"]:
            facts.append(
                ("holds up", f"{held:,} more of its order key, until replayed or discarded")
            )
    elif report["why"] and not report["waits"]:
        facts.append(("not done", report["why"]))
    if spent := time_spent(report):
        times = (f"{kind} {durations.describe(s * 1000)}" for kind, s in spent.items())
        facts.append(("time", ", ".join(times)))
    for wait in report["waits"]:
        facts.append(("waits for", describe(wait)))
        facts += [("wait's stamp", wait["stamp"])] * (wait["kind"] == "signal")
        facts += [("prompt", _prompt(wait["prompt"]))] * (wait["prompt"] is not None)
        facts += [("set aside", wait["problem"])] * bool(wait["problem"])
    if events := report["events"]:
        facts.append(("events", "{count:,}, of {size:,} bytes".format(**events)))
    facts += [("child", child) for child in report["children"]]
    if reference := report["checkpoint"]:
        about = "{size:,} bytes, version {version}, sha256 {sha256:.16}".format(**reference)
        facts.append(("state", about))
    return facts


def _print_values(report: Report) -> None:
    if "state_error" in report:
        out.print("", text(f"The state cannot be read: {report['state_error']}"), sep="\n")
    if "bytes_base64" in report and (report["bytes_base64"] or not report["encrypted"]):
        print(f"\nbytes (base64): {report['bytes_base64']}")
    steps = (report["execution"] or report["publisher"] or {}).get("steps", ())
    if values := {step["name"]: step["value"] for step in steps if "value" in step}:
        print("\nthe steps' values:")
        print_json(values)
    if "result" in report or "result_error" in report:
        print("\nthe result:" if "result" in report else "\nthe result cannot be shown:")
        print_json(report.get("result", report.get("result_error")))
    if "sent" in report:
        print("\nthe state as it was sent:")
        print_json(report["sent"].get("state", report["sent"]))
    if "state" in report:
        print(f"\nthe state {report['state_is']}:")
        print_json(report["state"])
    if (events := report["events"]) and "last" in events:
        print("\nthe last events:")
        print_json(events["last"])
    if given := [signal for signal in report["signals"] if "value" in signal]:
        print("\nsignals:")
        print_json(given)


def _prompt(prompt: object) -> Text:
    shown = prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)
    return text(printable(shown, 2000), lines=True)


def _side_by_side(records: list[Report]) -> list[tuple[Any, ...]]:
    def when(record: Report) -> str:
        return f"{_TIME_MEANS.get(record['status'], 'since')} {text(record['at'])}"

    return [
        ("status", *(m["status"] + ", being cancelled" * m.get("cancelling", 0) for m in records)),
        ("", *map(when, records)),
        ("attempts", *(record["attempts"] for record in records)),
    ]
