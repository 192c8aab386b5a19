"""Exits 1 if an invariant breaks or, with --sabotage, if none does."""

import argparse
import asyncio
import logging
import random
import shutil
import tempfile
import time
from collections import Counter

from integration.chaos import checker, sabotage
from integration.chaos.faults import Faults
from integration.chaos.rig import SHAPES, Rig
from tests.support import servers


async def settle(rig, chains, patience):
    """Waits for the run to drain by itself, for as long as it makes progress."""
    best, since = None, time.monotonic()
    while True:
        await until_the_sink_is_quiet(rig, chains)  # a look at the evidence starts processes
        evidence = await asyncio.to_thread(checker.gather, rig.folder, rig.store_urls)
        found = await asyncio.to_thread(checker.violations, evidence)
        if unsent := chains - len(evidence.acknowledged):
            found["never acknowledged"] = [unsent]
        if rig.transit and servers.redis(rig.transit.url, "DBSIZE"):
            found["transit is not empty"] = ["copies"]
        if exited := rig.exited():
            found["exited"] = exited
        if (progress := len(evidence.rows) + len(evidence.notified)) != best:
            best, since = progress, time.monotonic()
        may_clear = {"unfinished", "never acknowledged", "transit is not empty"}
        if not found.keys() & may_clear or time.monotonic() - since > patience:
            return evidence, found


async def until_the_sink_is_quiet(rig, chains):
    while True:
        calls = rig.finished_chains()
        await asyncio.sleep(2 + chains / 2500)
        if rig.finished_chains() == calls or calls >= chains:
            return


async def run(options, folder):
    chains, samples = -(-options.handoffs // 3), []

    async def sample():
        while True:
            await asyncio.sleep(1)
            samples.append(rig.usage())

    async with Rig(options.shape, folder, options.sabotage) as rig:
        await rig.start_servers()
        began = time.monotonic()
        rig.start_processes(chains, options.seconds)
        faults, sampling = Faults(rig, random.Random(options.seed)), asyncio.create_task(sample())
        await faults.run(options.faults, options.seconds, chains)
        evidence, found = await settle(rig, chains, 20 if options.sabotage else 90)
        sampling.cancel()
    peaks, grown = checker.growth(samples)
    handoffs = sum(row[0] != "order" for row in evidence.rows)
    print(f"{options.shape}, seed {options.seed}, {time.monotonic() - began:.0f} s")
    print(f"  {handoffs:,} handoffs completed, {len(evidence.notified):,} sink calls")
    print(f"  {faults.done.total()} faults: {dict(sorted(faults.done.items()))}")
    print(
        f"  left for a person: {dict(Counter(d['reason'] or 'unknown' for d in evidence.letters))}"
    )
    print(f"  peaks: {peaks}")
    return found | ({"grew": grown} if grown and options.seconds >= 120 else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--handoffs", type=int, default=103_500, help="three to a chain")
    parser.add_argument("--faults", type=int, default=105)
    parser.add_argument("--seconds", type=int, default=120, help="the least that it lasts")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sabotage", choices=sabotage.KINDS)
    options, folder = parser.parse_args(), tempfile.mkdtemp(prefix="handoff-chaos-")
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    found = asyncio.run(run(options, folder))
    for invariant, cases in found.items():
        print(f"  BROKEN: {invariant}, {len(cases):,} times, as in {str(cases[:3])[:600]}")
    if bool(found) != bool(options.sabotage):
        raise SystemExit(f"  Not as it should be. The logs are in {folder}")
    print(
        f"  The checker noticed {options.sabotage} being off."
        if found
        else "  All invariants held."
    )
    shutil.rmtree(folder)


main()
