"""Once migrated, the samples hold all that `docs/formats.md` says a store can hold."""

import re
from functools import cache

import cbor2
import pytest

from handoff_mq.records.rows import Row
from handoff_mq.store.migration import format_1
from tests.released import dumps
from tests.released.releases import RELEASES, ROOT

PAGE = (ROOT / "docs/formats.md").read_text().partition("\n## In a store")[2]

_NEW_DETAILS = (
    *("code", "made_by", "cancelled", "timeout", "stands", "changes", "lead", "deadlines"),
    *(
        "decision",
        "patch",
        "joined",
        "undo",
        "tries",
        "thread",
        "loose",
        "late",
        "uuids",
        "aliases",
    ),
)
_NEW_PARTS = (
    "joined",
    "joined:<hash of the step's name>",
    "joined-details:<the same>",
    "archive:<n>",
)
_NEW_ERASE_PARTS = (
    "holder:<id>:<child's id>:<child's channel>",
    "holds",
    "holds:<subject>:<child's id>:<child's channel>",
    "answer:<child's id>",
)
_UNRELEASED = "no release has written it yet"

NOT_SAMPLED = {
    "row publisher suspended": "a publisher waits in memory, so no release writes this",
    "row cell ordered": _UNRELEASED,
    "row cell signing": _UNRELEASED,
    **{f"detail {key}": _UNRELEASED for key in _NEW_DETAILS},
    **{f"part <kind>-{name}": _UNRELEASED for name in _NEW_PARTS},
    **{f"part {name}": _UNRELEASED for name in _NEW_ERASE_PARTS},
}

_SEAL_BYTES = 64
"""A checksum and a signature, in front of a journal's entries and details."""


def table(heading):
    """What each cell has in backticks, row by row, in the table whose header begins so."""
    lines = PAGE[PAGE.index(f"\n| {heading} |") + 1 :].partition("\n\n")[0].splitlines()[2:]
    return [[re.findall("`([^`]+)`", cell) for cell in line.split(" | ")] for line in lines]


def first_column(heading):
    return [name for row in table(heading) for name in row[0]]


def pattern(name):
    """`<...>` stands for a segment, and `...` for any number of them."""
    parts = re.split(r"(<[^>]*>|\.\.\.)", name)
    wildcards = {"...": ".*", "<version>": r"\d+"}
    return "".join(
        wildcards.get(part, "[^/]+") if at % 2 else re.escape(part) for at, part in enumerate(parts)
    )


def listed():
    """Each thing that the page lists, as a pattern that one of `held` must match."""
    wanted = {}
    for (kind,), statuses, _ in table("Kind"):
        for status in statuses:
            wanted[f"row {kind} {status}"] = f"queue [a-z]+/{kind}/{status}/.*"
    for stage in first_column("Further stage"):
        wanted[f"stage {stage}"] = f"queue live/[a-z]+/{stage}/.*"
    for lane in first_column("Lane"):
        after = "v[0-9]+" if lane.startswith("-") else ""
        wanted[f"lane {lane}"] = f"queue .*/{after}{pattern(lane)}"
    wanted |= {f"part {name}": f"part {pattern(name)}" for name in first_column("Part")}
    wanted |= {f"detail {key}": f"detail {key}" for key in first_column("Key")}
    return wanted


@cache
def held(store_kind):
    """The queues, the parts and the keys of journal details in every sample of every release."""
    found = set()
    for release in RELEASES:
        for scene in release.scenes(store_kind).values():
            for store in scene.keys() & {"store", "receiver's store"}:
                rows, parts = dumps.contents(store_kind, scene[store])
                for change in (format_1.convert(Row(*row)) for row in rows):
                    found.add(f"queue {change.puts[0].row.queue}")
                    parts += [(name, data) for (_, name), data in change.parts.items()]
                for name, data in parts:
                    found.add(f"part {name}")
                    if "-details:" in name and not data.startswith(b"\xffHMQ"):  # if not encrypted
                        found |= {f"detail {key}" for key in cbor2.loads(data[_SEAL_BYTES:])}
    return found


def missing(found):
    return {name for name, wanted in listed().items() if not any(map(_matcher(wanted), found))}


def _matcher(wanted):
    return re.compile(wanted).fullmatch


@pytest.mark.parametrize("store_kind", ["sqlite", "postgres", "redis"])
def test_the_samples_hold_each_kind_of_row_lane_and_part(store_kind):
    assert missing(held(store_kind)) == NOT_SAMPLED.keys()


@pytest.mark.parametrize(
    ("left_out", "noticed"),
    [
        ("/delivery/unknown/", "row delivery unknown"),
        ("/obituary/", "row chore obituary"),
        ("/called/", "stage called"),
        ("/vacancy", "row chore vacancy"),
        ("-alone", "lane -alone"),
        ("part pin:", "part pin:<time>:<random>"),
        ("detail cut_off", "detail cut_off"),
    ],
)
def test_what_no_sample_holds_is_noticed(left_out, noticed):
    fewer = {one for one in held("sqlite") if left_out not in one}
    assert missing(fewer) - NOT_SAMPLED.keys() == {noticed}
