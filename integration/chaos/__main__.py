"""Exits 1 if an invariant breaks or, with --sabotage, if none does."""

import argparse
import asyncio
import logging
import math
import random
import shutil
import tempfile
import time
from collections import Counter

import uvloop

from integration.chaos import business, case_checker, cases, checker, remains, sabotage
from integration.chaos.faults import Faults
from integration.chaos.rig import SHAPES, Rig
from tests.support import servers


def judge(rig):
    """The rows first, so that the books have all that led to them."""
    rows = [row for url in rig.store_urls for row in business.rows(url)]
    evidence = checker.gather(rig.folder, rig.store_urls, rows)
    book = case_checker.gather(rig.folder, rows)
    letters = [one for one in evidence.letters if one["channel"] not in checker.STAGES]
    return evidence, book, checker.violations(evidence) | case_checker.violations(book, letters)


async def settle(rig, chains, patience):
    """Waits for the run to drain by itself, for as long as it makes progress."""
    best, since = None, time.monotonic()
    while True:
        await until_the_sink_is_quiet(rig, chains)  # a look at the evidence starts processes
        evidence, book, found = await asyncio.to_thread(judge, rig)
        opened = len(evidence.acknowledged) + len(book.opened)
        if unsent := chains * (1 + rig.has_cases) - opened:
            found["never acknowledged"] = [unsent]
        if rig.transit and servers.redis(rig.transit.url, "DBSIZE"):
            found["transit is not empty"] = ["copies"]
        if exited := rig.exited():
            found["exited"] = exited
        if (progress := len(evidence.rows) + len(evidence.notified) + len(book.completed)) != best:
            best, since = progress, time.monotonic()
        may_clear = {"unfinished", "unfinished case", "never acknowledged", "transit is not empty"}
        if not found.keys() & may_clear or time.monotonic() - since > patience:
            return evidence, book, found


async def until_the_sink_is_quiet(rig, chains):
    while True:
        calls = rig.finished_chains()
        await asyncio.sleep(2 + chains / 2500)
        if rig.finished_chains() == calls or calls >= chains:
            return


async def run(options, folder):
    samples = []

    async def sample():
        while True:
            await asyncio.sleep(1)
            samples.append(rig.usage())

    async with Rig(options.shape, folder, options.sabotage) as rig:
        chains = math.ceil(options.handoffs / (2.9 + rig.has_cases * cases.MEAN_HANDOFFS))
        await rig.start_servers()
        began, patience = time.monotonic(), 20 if options.sabotage else 90
        rig.start_processes(chains, options.seconds)
        faults, sampling = Faults(rig, random.Random(options.seed)), asyncio.create_task(sample())
        await faults.run(options.faults, options.seconds, chains)
        struck_for = time.monotonic() - began
        evidence, book, found = await settle(rig, chains, patience)
        sampling.cancel()
        if rig.has_cases and not found:
            erased = {case for case, _ in book.erased}
            found = await remains.violations(rig.store_urls[0], erased, patience)
    peaks, grown = checker.growth(samples)
    handoffs = sum(row[0] != "order" for row in evidence.rows)
    handoffs += len(book.completed) + case_checker.children(book)
    took = time.monotonic() - began
    print(f"{options.shape}, seed {options.seed}, {took:.0f} s, with faults for {struck_for:.0f}")
    print(f"  {handoffs:,} handoffs completed, {len(evidence.notified):,} sink calls")
    if rig.has_cases:
        print(f"  {case_checker.summary(book)}")
    print(f"  {faults.done.total()} faults: {dict(sorted(faults.done.items()))}")
    print(
        f"  left for a person: {dict(Counter(d['reason'] or 'unknown' for d in evidence.letters))}"
    )
    print(f"  peaks: {peaks}")
    return found | ({"grew": grown} if grown and options.seconds >= 120 else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--handoffs", type=int, default=102_000, help="about how many complete")
    parser.add_argument("--faults", type=int, default=105)
    parser.add_argument("--seconds", type=int, default=120, help="the least that it lasts")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sabotage", choices=sabotage.KINDS)
    options, folder = parser.parse_args(), tempfile.mkdtemp(prefix="handoff-chaos-")
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    found = uvloop.run(run(options, folder))
    for invariant, some in found.items():
        print(f"  BROKEN: {invariant}, {len(some):,} times, as in {str(some[:3])[:600]}")
    if bool(found) != bool(options.sabotage):
        raise SystemExit(f"  Not as it should be. The logs are in {folder}")
    print(
        f"  The checker noticed {options.sabotage} being off."
        if found
        else "  All invariants held."
    )
    shutil.rmtree(folder)


main()
