"""What the import contract in `pyproject.toml` cannot say about the package's modules."""

import ast
import re

import pytest

from tests.support.docs import ROOT

SOURCES = {
    str(path.relative_to(ROOT)): ast.parse(path.read_text())
    for path in sorted((ROOT / "handoff_mq").rglob("*.py"))
}
STANDARD = {"_replace", "_fields", "_make", "_exit"}
"""Public in the standard library, for all their underscores."""


def private_names(tree):
    """Those that the module defines, as a class's member or as an attribute that it sets."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.attr if isinstance(node, ast.Attribute) else node.id


def trespasses(tree, ours):
    own = set(private_names(tree))
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("handoff_mq"):
            yield from (alias.name for alias in node.names if re.match("_[^_]", alias.name))
        elif isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
            is_inherited = ast.unparse(node.value) in ("self", "cls", "super()")
            if node.attr in ours - own - STANDARD and not is_inherited:
                yield ast.unparse(node)


def test_no_module_reaches_into_the_private_names_of_another():
    ours = {name for tree in SOURCES.values() for name in private_names(tree)}
    assert list(trespasses(ast.parse("mq._engine.close()"), ours)) == ["mq._engine"]
    found = {path: list(trespasses(tree, ours)) for path, tree in SOURCES.items()}
    # These only happen to share a name with one of ours. They are asyncpg's, asyncio's, the Agents
    # SDK's and pydantic-ai's, which have no public way to them.
    allowed = {"connection._transport", "handle._context", "input._context", "capability._registry"}
    assert {name for names in found.values() for name in names} <= allowed


def test_each_class_says_what_it_is_for():
    silent = [
        f"{path}: {node.name}"
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert silent == []


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_a_guide_names_exist(page):
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / page).read_text())
    assert named
    assert [
        n for n in named if not (ROOT / n).exists() and not (ROOT / "handoff_mq" / n).exists()
    ] == []
