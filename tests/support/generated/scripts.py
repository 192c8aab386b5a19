"""Handlers as trees that grow from a seed, and the edits that a deploy might make to them."""

import random
from dataclasses import dataclass, replace
from itertools import count

EDITS = ("rename", "argument", "insert", "patch", "delete", "swap")


@dataclass(frozen=True)
class Node:
    kind: str
    children: tuple["Node", ...] = ()
    id: str = ""
    """What the outside world knows it by. An edit may change `name`, and never this."""
    name: str = ""
    argument: int = 0
    style: str = "async"
    outcome: str = "answers"
    """Or `declines`, `hangs` or `cancels`."""
    after: str = ""
    """It ends only once the handler has received this one."""
    repeat: bool = True
    has_undo: bool = False

    def walk(self):
        return [self, *(node for child in self.children for node in child.walk())]


@dataclass(frozen=True)
class Script:
    seed: int
    root: Node
    is_def: bool
    replays_by: str
    """A `crash`, or a `failure` of the handler's own code."""
    edited: Node | None
    edited_after: int
    """So many records."""

    @property
    def is_deterministic(self):
        return not self.edited and all(node.kind != "drift" for node in self.root.walk())


def generate(seed):
    source, is_def = random.Random(seed), seed % 5 == 0
    grower = _Grower(source, is_def)
    parts = [grower.node(2) for _ in range(source.randint(2, 4))]
    if seed % 11 == 0:
        parts.insert(source.randrange(len(parts)), grower.leaf("drift"))
    ending = source.choice(["", "", "", "reject", "wait", "wait" if is_def else "step"])
    if ending:
        parts.append(grower.leaf(ending, outcome="cancels", repeat=True, has_undo=False))
    root = Node("sequence", tuple(parts))
    edited = _edit(source, root, grower.leaf("step", has_undo=False)) if seed % 3 == 0 else None
    replays_by = "failure" if is_def else source.choice(["crash", "failure"])
    return Script(seed, root, is_def, replays_by, edited, source.randint(1, 6))


class _Grower:
    def __init__(self, source, is_def):
        self._source, self._is_def, self._numbers = source, is_def, count()

    def leaf(self, kind=None, **fixed):
        source, name = self._source, f"n{next(self._numbers)}"
        kind = kind or source.choice(["step", "step", "step", "wait", "ask", "sleep"])
        is_plain = fixed.get("outcome", "answers") == "answers"
        may_block = fixed.get("outcome") in (None, "declines") and "after" not in fixed
        chosen = {
            "style": source.choice(["async", "async", "lambda", "def" if may_block else "async"]),
            "repeat": not is_plain or source.random() < 0.85,
            "has_undo": is_plain and source.random() < 0.3,
        }
        return Node(kind, id=name, name=name, **chosen | fixed)

    def node(self, depth):
        source, kinds = self._source, ["leaf", "leaf", "fallback", "unanswered", "shrinking"]
        kinds += ["sequence", "loop"] * depth
        if not self._is_def:
            kinds += ["race", "race", "order", "timeout", *["gather", "group"] * depth]
        match kind := source.choice(kinds):
            case "leaf":
                return self.leaf()
            case "shrinking":
                return self.leaf(kind, has_undo=False)
            case "fallback":
                first = self.leaf(source.choice(["step", "step", "ask"]), outcome="declines")
                return Node("try", (first, self.node(max(depth - 1, 0))))
            case "unanswered":
                return Node("try", (self.leaf("expiring wait", outcome="hangs"), self.leaf()))
            case "timeout":
                slow = self.leaf(source.choice(["step", "step", "wait"]), outcome="hangs")
                return Node("try", (Node(kind, (slow,)), self.leaf()))
            case "race" | "order":
                return self._race(kind)
            case "loop":
                return replace(self.leaf(kind), children=(self.node(depth - 1),))
        return Node(kind, tuple(self.node(depth - 1) for _ in range(source.randint(2, 3))))

    def _race(self, kind):
        """The loser of a `race` is cancelled. In an `order`, both end."""
        source = self._source
        first = self.leaf()
        second = source.choice(["wait", "step" if first.kind == "step" else "wait"])
        how = {"outcome": "hangs"} if kind == "race" else {"after": first.id, "repeat": True}
        return Node(kind, tuple(source.sample([first, self.leaf(second, **how)], 2)))


def _edit(source, root, new):
    kind = source.choice(EDITS)
    target = source.choice([node for node in root.walk() if node.kind == "sequence"])
    parts, at = list(target.children), source.randrange(len(target.children) - 1)
    if kind in ("rename", "argument"):
        target = source.choice([node for node in root.walk() if node.id])
        change = {"name": f"{target.name} renamed"} if kind == "rename" else {"argument": 1}
        return _with(root, target, replace(target, **change))
    if kind == "delete":
        del parts[at]
    elif kind == "swap" and parts[at + 1].outcome != "cancels":
        parts[at : at + 2] = parts[at + 1], parts[at]
    else:
        parts.insert(at, Node("patch", (new,)) if kind == "patch" else new)
    return _with(root, target, replace(target, children=tuple(parts)))


def _with(node, old, new):
    children = tuple(_with(child, old, new) for child in node.children)
    return new if node is old else replace(node, children=children)
