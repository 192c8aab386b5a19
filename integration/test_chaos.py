"""A short chaos run, and the checker on runs that went wrong. `make chaos` has the long ones."""

import subprocess
import sys

import pytest

from integration import servers
from integration.chaos import books, case_checker, checker
from integration.conftest import require
from tests.support.docs import ROOT


@pytest.mark.timeout(400)
def test_a_short_run_breaks_no_invariant():
    require(lambda: [servers.find(program) for program in ("initdb", "rabbitmq-server")])
    options = ["postgres", "--handoffs", "5000", "--faults", "15", "--seconds", "15"]
    command = [sys.executable, "-m", "integration.chaos", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


ROWS = [[agent, 1, books.fingerprint(books.state_for(1))] for agent in books.AGENTS]
SOUND = checker.Evidence({1}, ROWS, [[1]], [["plan", 1]], [], [])


def letter(reason):
    return [{"channel": "act", "key": "1/x", "reason": reason}]


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        ({}, []),
        ({"rows": ROWS[:1], "letters": letter("expired")}, []),
        ({"rows": ROWS[:1]}, ["unfinished"]),
        ({"acknowledged": set()}, ["rolled back, but seen"]),
        ({"rows": ROWS + ROWS[:1]}, ["written twice"]),
        ({"rows": [["plan", 1, "other"], *ROWS[1:]]}, ["altered state"]),
        ({"late": [["plan", 1, 0.5]]}, ["started late"]),
        ({"notified": [[1], [1]]}, ["sink called twice"]),
        ({"charged": [["plan", 1]] * 2}, ["step repeated"]),
        ({"letters": letter("handler_failed")}, ["wrong dead letter"]),
    ],
)
def test_the_checker_notices(change, broken):
    assert list(checker.violations(SOUND._replace(**change))) == broken


def test_the_checker_notices_a_leak():
    assert checker.growth([{"relay": (50 + second, 4)} for second in range(100)])[1]
    assert not checker.growth([{"relay": (50 + second % 2, 4)} for second in range(100)])[1]


CASES = case_checker.Casebook(
    opened=[[0], [2], [4]],
    completed=[[0, 0, 1.0, 2.0], [2, 0, 1.0, 2.0], [1, 0, 1.0, 2.0]],
    ran=[[0, "draft", 1.0], [0, "draft", 1.2]],
    got=[[0, "draft", 7, 1.5], [0, "draft", 7, 1.9], [0, "read", 9, 1.5]],
    ended=[[2, "verdict", 5], [2, "verdict", 5]],
    told=[[2, 5, None], [2, 6, None], [2, 5, True], [2, 6, False]],
    cancels=[[4, None, None], [4, True, 3.0]],
    not_yet=[[4, "pack", 2.9], [4, "post", 3.1]],
    started=[[4, "pack"]],
    turns=[[1, 0, 1.0], [1, 1, 2.1]],
    used=[["seats", 1.0, 1.1, 1.2]] * 3 + [["calls", 1.0, 1.1, 1.2]] * 4,
    heard=[[0, "completed", [[7, 0], [7, 1], [7, 2]]]],
    erased=[[9, False]],
)


@pytest.mark.parametrize(
    ("book", "line", "broken"),
    [
        ("opened", [3], "unfinished case"),
        ("completed", [0, 0, 3.0, 4.0], "case completed twice"),
        ("ran", [0, "draft", 1.6], "finished step ran again"),
        ("got", [0, "read", 8, 2.0], "finished step ran again"),
        ("ended", [2, "verdict", None], "wait ended twice"),
        ("told", [2, 8, True], "wait ended twice"),
        ("told", [2, 5, False], "wait ended twice"),
        ("turns", [1, 1, 1.9], "out of order"),
        ("turns", [1, 2, 9.0], "out of order"),
        ("started", [4, "post"], "started after its cancel"),
        ("completed", [4, 0, 1.0, 2.0], "started after its cancel"),
        ("used", ["seats", 1.0, 1.15, 1.3], "limit exceeded"),
        ("used", ["calls", 1.8, 1.9, 2.5], "limit exceeded"),
        ("heard", [0, "completed", [[6, 0], [7, 0], [7, 1], [7, 2]]], "wrong events"),
        ("erased", [59, True], "shown after its erase"),
        ("altered", [1], "altered history"),
    ],
)
def test_the_checker_of_cases_notices(book, line, broken):
    assert case_checker.violations(CASES, []) == {}
    spoiled = CASES._replace(**{book: [*getattr(CASES, book), line]})
    assert list(case_checker.violations(spoiled, [])) == [broken]
