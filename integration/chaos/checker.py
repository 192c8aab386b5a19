"""Judges a run by the producers' logs, the business table and the sink's log.

Of handoff_mq it asks only what an operator sees: the lists of dead letters and unknown deliveries.
"""

import json
import subprocess
import sys
from collections import Counter
from functools import cache
from typing import NamedTuple

from integration.chaos import books

ALLOWED_REASONS = {"expired", "step_unknown", "too_old", "crash_loop", None}  # None: unknown
STAGES = (*books.AGENTS, "notify")


class Evidence(NamedTuple):
    acknowledged: set
    rows: list
    notified: list
    charged: list
    late: list
    letters: list


def gather(folder, store_urls, rows):
    def listed(url, *command):
        arguments = [sys.executable, "-m", "handoff_mq", *command, "--json", "--store", url]
        return json.loads(subprocess.check_output(arguments))

    return Evidence(
        {chain for (chain,) in books.read(folder, "acknowledged-*")},
        [row for row in rows if row[0] != "case"],
        *(books.read(folder, book) for book in ("notified", "charged", "late")),
        [d for url in store_urls for c in (["dlq", "list"], ["unknown"]) for d in listed(url, *c)],
    )


@cache
def _fingerprint(chain):
    return books.fingerprint(books.state_for(chain))


def violations(evidence):
    """By invariant, the cases that break it."""
    rows = [row for row in evidence.rows if row[0] != "order"]
    done = Counter((stage, chain) for stage, chain, _ in rows)
    calls = Counter(("notify", chain) for (chain,) in evidence.notified)
    visible = {(d["channel"], d["key"].partition("/")[0]) for d in evidence.letters}

    def is_lost(chain):
        stop = next((s for s in STAGES if (s, chain) not in done and (s, chain) not in calls), None)
        return stop is not None and (stop, str(chain)) not in visible

    found = {
        "unfinished": sorted(filter(is_lost, evidence.acknowledged)),
        "rolled back, but seen": [
            row for row in rows if row[0] == "rolled back" or row[1] not in evidence.acknowledged
        ],
        "written twice": [key for key, count in done.items() if count > 1],
        "altered state": [row for row in rows if row[2] != _fingerprint(row[1])],
        "started late": evidence.late,
        "sink called twice": [key for key, count in calls.items() if count > 1],
        "step repeated": [k for k, n in Counter(map(tuple, evidence.charged)).items() if n > 1],
        "wrong dead letter": [d for d in evidence.letters if d["reason"] not in ALLOWED_REASONS],
    }
    return {invariant: cases for invariant, cases in found.items() if cases}


def growth(samples):
    """The peaks of memory and sockets in the second and last quarters, and what has grown."""
    quarter, peaks, grown = len(samples) // 4, {}, []
    for name in samples[0] if quarter else ():
        early, late = (
            [round(max(values)) for values in zip(*(sample[name] for sample in part), strict=True)]
            for part in (samples[quarter : 2 * quarter], samples[-quarter:])
        )
        peaks[name] = f"{early[0]} to {late[0]} MB, {early[1]} to {late[1]} sockets"
        if late[0] > early[0] * 1.2 + 10 or late[1] > early[1] + 10:
            grown.append(f"{name}: {peaks[name]}")
    return peaks, grown
