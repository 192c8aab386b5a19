"""What the run leaves for the checker: lines in files, and rows in the business's own table."""

import hashlib
import json
import os
import random
from pathlib import Path

AGENTS = ("plan", "act", "report")


def write(book, *entry):
    """One `write` call, so that a kill leaves the whole line or none of it."""
    descriptor = os.open(f"{book}.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, (json.dumps(entry) + "\n").encode())
    os.close(descriptor)


def read(folder, pattern):
    texts = [path.read_text() for path in sorted(Path(folder).glob(f"{pattern}.jsonl"))]
    return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]


def state_for(chain):
    """One in fifty is large enough to be cut into chunks."""
    size = 100_000 if chain % 50 == 7 else 500
    return {"chain": chain, "seen": (chain, {1.5}), "notes": random.Random(chain).randbytes(size)}


def fingerprint(state):
    return hashlib.sha256(repr(state).encode()).hexdigest()[:16]
