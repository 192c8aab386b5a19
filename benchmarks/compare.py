"""`python -m benchmarks.compare [--rounds N] [NAME]...`: us and the peers, turn and turn about."""

import argparse
import statistics
import sys
from contextlib import contextmanager

from benchmarks.lineup import EXTRAS, OURS
from benchmarks.peers import PEERS
from benchmarks.trial import measure
from integration import servers

COLUMNS = {
    "rate": ("End to end /s", ",.0f"),
    "drain": ("Drain /s", ",.0f"),
    "p50": ("p50 ms", ".1f"),
    "p99": ("p99 ms", ".1f"),
    "cpu": ("CPU s per 1,000", ".2f"),
    "memory": ("Peak MB", ".0f"),
}


@contextmanager
def private_servers():
    with servers.Postgres() as postgres, servers.Redis() as redis, servers.RabbitMQ() as rabbit:
        yield {"postgres": postgres.url, "redis": redis.url, "broker": rabbit.url}


def cell(runs, column):
    values, form = [run[column] for run in runs if column in run], COLUMNS[column][1]
    if not values:
        return ""
    spread = f" ({min(values):{form}}-{max(values):{form}})" if column != "memory" else ""
    return f"{statistics.median(values):{form}}{spread if len(values) > 1 else ''}"


def main():
    lineup = OURS | PEERS | EXTRAS
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=list(lineup))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    results = {name: [] for name in options.names}
    with private_servers() as urls:
        for _ in range(options.rounds):
            for name, runs in results.items():
                runs.append(measure(lineup[name], urls))
                print(name, {k: round(v, 2) for k, v in runs[-1].items()}, file=sys.stderr)
    print("| |", " | ".join(title for title, _ in COLUMNS.values()), "|")
    print("|---" * (len(COLUMNS) + 1) + "|")
    for name, runs in results.items():
        print("|", lineup[name].label, "|", " | ".join(cell(runs, c) for c in COLUMNS), "|")


if __name__ == "__main__":
    main()
