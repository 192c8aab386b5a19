"""`python -m benchmarks.agents [--rounds N] [NAME]...`: agents' work, against DBOS on PostgreSQL.

Each side has one worker process and no broker. The rounds are interleaved.
"""

import argparse
import statistics
import time
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks.lineup import Entry
from benchmarks.trial import Trial
from integration import servers

AT_ONCE = 50
TURN, THINKING_SECONDS = 140, 1


class Runs(Trial):
    """Each message starts a run."""

    def prepare(self):
        self.start()

    def measure(self):
        return self.end_to_end()["rate"]


class Chat(Trial):
    """The first message starts a chat, and each later one is a signal."""

    def prepare(self):
        self.start()
        for _ in range(1, TURN):
            self._arrivals(self._send(1))

    def measure(self):
        """Milliseconds from the call that signals to the start of the step that answers."""
        time.sleep(THINKING_SECONDS)
        [turn] = self._send(1)
        return (self._arrivals([turn])[0] - self._times[2 * turn]) * 1000


class Row(NamedTuple):
    label: str
    trial: type[Runs | Chat]
    count: int
    state_bytes: int = 1 << 10


ROWS = {
    "steps": Row("Runs /s of 30 steps, each given a history of 100 KiB", Runs, AT_ONCE, 100 << 10),
    "tools": Row("Runs /s of a pydantic-ai agent with 10 tool turns", Runs, AT_ONCE),
    "chat": Row(f"ms from a signal to the next step, at turn {TURN} of a chat", Chat, 1),
    "suspended": Row("The same, where our handler has been suspended", Chat, 1),
}


def spread(values, form=".1f"):
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


def measure(name, url, rounds):
    """Returns our figure and DBOS's, for each round."""
    row, sides = ROWS[name], []
    with ExitStack() as stack:
        for module in ("agent_ours", "agent_dbos"):
            entry = Entry(module, module, row.count, "postgres", name, True, row.state_bytes)
            capacity = TURN + row.count * (rounds + 1)
            sides.append(stack.enter_context(row.trial(entry, {"postgres": url}, capacity)))
            sides[-1].prepare()
        return [[side.measure() for side in sides] for _ in range(rounds)]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print("| | handoff_mq | DBOS | Ratio |\n|---|---|---|---|")
    with servers.Postgres() as postgres:
        for name in options.names:
            rounds = measure(name, postgres.url, options.rounds)
            ratios = spread([ours / theirs for ours, theirs in rounds], ".2f")
            cells = [ROWS[name].label, *map(spread, zip(*rounds, strict=True)), ratios]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
