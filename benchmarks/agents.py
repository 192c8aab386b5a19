"""`python -m benchmarks.agents [--rounds N] [NAME]...`: agents' work, against DBOS on PostgreSQL.

Each side has one worker process and no broker. The rounds are interleaved.
"""

import argparse
import statistics
import time

from benchmarks.lineup import Entry
from benchmarks.trial import Trial
from integration import servers

AT_ONCE = 50
HISTORY_BYTES = 100 << 10
TURN, AROUND, THINKING_SECONDS = 140, 2, 1


class Chat(Trial):
    """Its first message starts the chat, and each later one is a signal."""

    def turn(self):
        """Milliseconds from the call that signals to the start of the step that answers."""
        [number] = self._send(1)
        return (self._arrivals([number])[0] - self._times[2 * number]) * 1000


def rate(entry, urls):
    with Trial(entry, urls, capacity=1000) as running:
        running.start()
        return running.end_to_end()["rate"]


def wake(entry, urls):
    with Chat(entry, urls, capacity=1000) as chat:
        chat.start()
        for _ in range(1, TURN - AROUND):
            chat.turn()
        taken = []
        for _ in range(2 * AROUND + 1):
            time.sleep(THINKING_SECONDS)
            taken.append(chat.turn())
        return statistics.median(taken)


ROWS = {
    "steps": ("Runs a second of 30 steps, each given the history", rate, AT_ONCE, HISTORY_BYTES),
    "tools": ("Runs a second of a pydantic-ai agent with 10 tool turns", rate, AT_ONCE, 1 << 10),
    "chat": (f"Milliseconds from a signal to the next step, at turn {TURN}", wake, 1, 1 << 10),
}


def spread(values, form=".1f"):
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| | handoff_mq | DBOS | Ratio |\n|---|---|---|---|")
    with servers.Postgres() as postgres:
        for name in options.names:
            label, measure, count, size = ROWS[name]
            sides = [
                Entry(module, module, count, variant=name, is_embedded=True, state_bytes=size)
                for module in ("agent_ours", "agent_dbos")
            ]
            urls = {"postgres": postgres.url}
            rounds = [[measure(side, urls) for side in sides] for _ in range(options.rounds)]
            ratios = spread([ours / theirs for ours, theirs in rounds], ".2f")
            print("|", " | ".join([label, *map(spread, zip(*rounds, strict=True)), ratios]), "|")


if __name__ == "__main__":
    main()
