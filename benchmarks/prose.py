"""Real English for states: the docstrings and help topics that come with Python."""

import ast
import sysconfig
import warnings
from pathlib import Path
from pydoc_data.topics import topics


def paragraphs(size):
    """Distinct paragraphs, `size` characters in all."""
    found, total = {}, 0
    for text in _texts():
        for paragraph in text.split("\n\n"):
            words = " ".join(paragraph.split())
            if len(words) > 60 and words not in found:
                found[words], total = None, total + len(words)
                if total >= size:
                    return list(found)
    raise RuntimeError(f"this Python has only {total:,} characters of prose")


def _texts():
    yield from topics.values()
    documented = (ast.Module, ast.ClassDef, ast.FunctionDef)
    for folder in (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")):
        for path in sorted(Path(folder).rglob("*.py")):
            if not {"test", "tests", "site-packages"} & set(path.relative_to(folder).parts):
                with warnings.catch_warnings(action="ignore"):
                    nodes = ast.walk(ast.parse(path.read_bytes()))
                yield from (ast.get_docstring(n) or "" for n in nodes if isinstance(n, documented))


def conversation(texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
