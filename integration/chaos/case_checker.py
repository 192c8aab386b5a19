"""Judges the cases by what their handlers and their caller wrote down.

No rule allows for faults, or compares times that a freeze or a slow reply could pull apart. Each
compares a time that was read before one write with a time that was read after another.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from typing import NamedTuple

from integration.chaos import books, cases

SURE_SECONDS = 1.2
"""A place that was asked for this recently is still held, since that is under half a lease."""


class Casebook(NamedTuple):
    """Each field is the lines of a book."""

    opened: list = ()
    completed: list = ()  # case, turn, when its call began, when it was about to commit
    ran: list = ()  # case, step, when its handler's call began
    got: list = ()  # case, step, value, when
    ended: list = ()  # case, wait, outcome
    told: list = ()  # case, value, whether it won or None before the answer
    cancels: list = ()  # case, the answer or None before it, when
    not_yet: list = ()  # case, what, a time before the write that lets it start
    started: list = ()  # case, what
    turns: list = ()  # case, turn, when its call began
    used: list = ()  # limit, when it was asked for, started and ended
    heard: list = ()  # case, status, the events that stood
    erased: list = ()  # case, whether its secret was still shown
    altered: list = ()


def gather(folder, rows):
    found = {name: books.read(folder, name.replace("_", " ")) for name in Casebook._fields}
    return Casebook(**found | {"completed": [row[1:] for row in rows if row[0] == "case"]})


def _grouped(lines, width):
    groups = defaultdict(list)
    for line in lines:
        groups[tuple(line[:width])].append(line[width:])
    return groups


def _cancelled_at(book):
    return {case: when for case, answer, when in book.cancels if answer}


def _unfinished(book, letters):
    done = Counter(case for case, *_ in book.completed)
    excused = {letter["key"].partition("/")[0] for letter in letters}
    # A cancel that was not answered False may have worked.
    tries = Counter(case for case, answer, _ in book.cancels if answer is None)
    tries.subtract(case for case, answer, _ in book.cancels if answer is False)
    for (case,) in book.opened:
        wanted = {"chat": cases.TURNS, "profile": 0}.get(cases.kind_of(case), 1)
        if done[case] < wanted and not tries[case] and str(case) not in excused:
            yield case


def _repeated_steps(book):
    got = _grouped(book.got, 2)
    yield from (key for key, lines in got.items() if len({value for value, _ in lines}) > 1)
    for case, step, began in book.ran:
        if any(when < began for _, when in got.get((case, step), ())):
            yield case, step


def _waits_that_ended_twice(book):
    answers = _grouped(book.told, 1)
    for (case, wait), outcomes in _grouped(book.ended, 2).items():
        [outcome], told = outcomes[0], dict(answers.get((case,), ()))
        winners = {value for value, has_won in told.items() if has_won}
        is_told = wait != "verdict" or outcome is None or told.get(outcome, False) is not False
        if (
            any(one != [outcome] for one in outcomes)
            or not is_told
            or any(w != outcome for w in winners)
        ):
            yield case, wait


def _out_of_order(book):
    committing = {(case, turn): when for case, turn, _, when in book.completed}
    for case, turn, began in book.turns:
        if turn and committing.get((case, turn - 1), float("inf")) > began:
            yield case, turn


def _after_their_cancels(book):
    cancelled, not_yet = _cancelled_at(book), _grouped(book.not_yet, 2)
    yield from ((case, "completion") for case, *_ in book.completed if case in cancelled)
    for case, what in book.started:
        if case in cancelled and min(not_yet[case, what])[0] > cancelled[case]:
            yield case, what


def most_used(book):
    """The most places that were surely held at once, and permits surely given within a second."""
    spans = _grouped(book.used, 1)
    held = [span for span in spans["seats",] if span[2] - span[0] < SURE_SECONDS]
    starts, ends = (sorted(span[n] for span in held) for n in (1, 2))
    seats = max((n + 1 - bisect_right(ends, at) for n, at in enumerate(starts)), default=0)
    given = sorted(spans["calls",])
    asks = [asked for asked, *_ in given]
    seconds = ((given[n : bisect_left(asks, at + 1)], at + 1) for n, at in enumerate(asks))
    calls = max((sum(span[1] < end for span in some) for some, end in seconds), default=0)
    return seats, calls


def _wrong_events(book):
    drafts = {case: value for case, step, value, _ in book.got if step == "draft"}
    for case, status, events in book.heard:
        if status == "completed" and events != [[drafts[case], n] for n in range(3)]:
            yield case, events


def violations(book, letters):
    """By invariant, the cases that break it."""
    seats, calls = most_used(book)
    found = {
        "unfinished case": _unfinished(book, letters),
        "case completed twice": (k for k, rows in _grouped(book.completed, 2).items() if rows[1:]),
        "finished step ran again": _repeated_steps(book),
        "wait ended twice": _waits_that_ended_twice(book),
        "out of order": _out_of_order(book),
        "started after its cancel": _after_their_cancels(book),
        "limit exceeded": [(seats, calls)] * (seats > cases.SEATS or calls > cases.CALLS_A_SECOND),
        "wrong events": _wrong_events(book),
        "shown after its erase": (case for case, is_shown in book.erased if is_shown),
        "altered history": book.altered,
    }
    return {invariant: some for invariant, each in found.items() if (some := list(each))}


def children(book):
    """How many children of joins have completed."""
    joins = {case: outcome for case, wait, outcome in book.ended if wait == "parts"}
    return sum(one is not None for some in joins.values() for one in some)


def summary(book):
    verdicts = {case: outcome for case, wait, outcome in book.ended if wait == "verdict"}
    timeouts, (seats, calls) = sum(one is None for one in verdicts.values()), most_used(book)
    return (
        f"{children(book):,} of those in joins; {len(book.opened):,} cases, "
        f"{len(verdicts) - timeouts:,} signalled, "
        f"{timeouts:,} timed out, {len(_cancelled_at(book)):,} cancelled, "
        f"{len(book.heard):,} followed, {len(book.erased):,} erased; "
        f"at most {seats} of {cases.SEATS} places "
        f"and {calls} of {cases.CALLS_A_SECOND} calls a second"
    )
