"""`python -m benchmarks.compare [--rounds N] [NAME]...`: us and the peers, turn and turn about."""

import argparse
import statistics
import sys
from contextlib import contextmanager
from html import escape
from pathlib import Path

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

RATIOS = {
    "`send` on PostgreSQL, against aio-pika": ("rate", "postgres", "bare"),
    "`send` on Redis, against aio-pika": ("rate", "redis", "bare"),
    "Draining, against aio-pika": ("drain", "postgres", "bare"),
    "`send(tx=)`, against txoutbox": ("rate", "tx", "txoutbox"),
    "Median latency with no broker, against pgqueuer": (
        "p50",
        "embedded",
        "pgqueuer",
    ),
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


def chart(rates):
    """Bars of the median end-to-end rate, by label, as SVG."""
    rows, scale = [], 380 / max(rates.values())
    for place, (label, rate) in enumerate(sorted(rates.items(), key=lambda item: -item[1])):
        y, colour = 36 + 24 * place, "#2457c5" if label.startswith("handoff_mq") else "#9aa3b5"
        rows.append(
            f'<text x="270" y="{y + 13}" text-anchor="end">{escape(label)}</text>'
            f'<rect x="280" y="{y}" width="{rate * scale:.0f}" height="17" fill="{colour}"/>'
            f'<text x="{286 + rate * scale:.0f}" y="{y + 13}">{rate:,.0f}</text>\n'
        )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{44 + 24 * len(rows)}" '
        'font-family="sans-serif" font-size="13">\n'
        '<rect width="100%" height="100%" fill="#fff"/>\n'
        '<text x="280" y="22" font-weight="bold">End to end, per second</text>\n'
        f"{''.join(rows)}</svg>\n"
    )


def main():
    lineup = OURS | PEERS | EXTRAS
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=list(lineup))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="where to write an SVG")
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
    print("\n| | Ratio of the medians |\n|---|---|")
    for label, (column, *names) in RATIOS.items():
        if results.keys() >= set(names):
            ours, theirs = (statistics.median(run[column] for run in results[n]) for n in names)
            print(f"| {label} | {ours / theirs:.2f} |")
    if options.chart:
        main_runs = {
            lineup[name].label: runs for name, runs in results.items() if name not in EXTRAS
        }
        rates = {
            label: statistics.median(r["rate"] for r in runs) for label, runs in main_runs.items()
        }
        options.chart.write_text(chart(rates))


if __name__ == "__main__":
    main()
