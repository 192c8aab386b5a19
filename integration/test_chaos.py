"""A short chaos run, and the checker on runs that went wrong. `make chaos` has the long ones."""

import subprocess
import sys

import pytest

from integration import servers
from integration.chaos import books, checker
from integration.conftest import require
from tests.support.docs import ROOT


def test_a_short_run_breaks_no_invariant():
    require(lambda: [servers.find(program) for program in ("initdb", "rabbitmq-server")])
    options = ["postgres", "--handoffs", "900", "--faults", "15", "--seconds", "15"]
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
