"""Which classes a state or a step's value may hold, and how a fresh process finds them."""

import re
import subprocess
import sys
import textwrap
import types
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, TypedDict

import attrs
import msgspec
import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel, Field, create_model

from handoff_mq import SchemaError, SerializationError, TooLarge
from handoff_mq.records.status import Refused
from handoff_mq.state.catalog import Catalog
from tests.state.codec import LIMIT, cross, encode, schema
from tests.support.docs import ROOT

PRELUDE = """
import pathlib, sys
from handoff_mq.records.status import Refused
from handoff_mq.state.catalog import Catalog
"""
CROSS = """
if sys.argv[1] == "send":
    pathlib.Path("data").write_bytes(schema.encode(make(), 1 << 20).data)
else:
    try:
        back = schema.decode(pathlib.Path("data").read_bytes(), 1)
        print(repr(back), back == make())
    except Refused as refusal:
        print(refusal.detail, "imported" if "vendor.lazy" in sys.modules else "not imported")
"""


@pytest.fixture
def crossed(tmp_path):
    """Runs the same code in a sender and a fresh receiver, and returns what they printed."""
    (tmp_path / "vendor").mkdir()
    (tmp_path / "vendor/__init__.py").touch()
    (tmp_path / "vendor/lazy.py").write_text(
        "import dataclasses\n@dataclasses.dataclass\nclass Reply:\n    count: int\n"
    )

    def run(source):
        (tmp_path / "app.py").write_text(PRELUDE + textwrap.dedent(source) + CROSS)
        for side in ("send", "receive"):
            command = [sys.executable, "app.py", side]
            env = {"PYTHONPATH": str(ROOT)}
            done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
            if done.returncode:
                return f"{side}: {done.stderr.splitlines()[-1]}"
        return done.stdout.strip()

    return run


LAZY = """
    import vendor

    def make():
        from vendor.lazy import Reply
        return Reply("not a number")
"""


@pytest.mark.parametrize("listed", ["vendor", "[vendor]", "['vendor.lazy']"])
def test_a_listed_package_is_unchecked_and_imported_as_needed(crossed, listed):
    printed = crossed(f"{LAZY}\n    schema = Catalog({listed}).schema(None)")
    assert printed == "Reply(count='not a number') True"


@pytest.mark.parametrize("kind", ["schema(None)", "step_schema(make)"])
def test_a_payload_imports_nothing_that_is_not_listed(crossed, kind):
    listed = "[vendor] if sys.argv[1] == 'send' else []"
    printed = crossed(f"{LAZY}\n    schema = Catalog({listed}).{kind}")
    assert "no single class" in printed and printed.endswith("not imported")


def test_a_step_is_refused_a_class_that_only_it_imports(crossed):
    printed = crossed(f"{LAZY}\n    schema = Catalog([]).step_schema(make)")
    assert printed.startswith("send:") and "import it at the top" in printed


def test_a_step_may_be_the_first_to_import_a_common_sdk(crossed):
    assert crossed("""
        def make():
            from mcp.types import TextContent
            return TextContent(type="text", text="hi")
        schema = Catalog([]).step_schema(make)
    """).endswith("True")


def test_an_applications_own_agents_package_is_no_sdk(crossed, tmp_path):
    (tmp_path / "agents.py").write_text((tmp_path / "vendor/lazy.py").read_text())
    assert "expected int" in crossed("""
        from agents import Reply
        make, schema = lambda: Reply("one"), Catalog([]).schema(Reply)
    """)


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("int", "7"),
        ("Order", "Order(id=1)"),
        ("list[Order] | None", "[Order(id=1)]"),
        ("dict[str, Parsed[Order]]", "{'a': Parsed[Order](parsed=Order(id=1))}"),
        ("Literal['a', 1]", "'a'"),
        ("tuple[int, ...]", "(1,)"),
    ],
)
@pytest.mark.parametrize("kind", ["schema(Reply)", "step_schema(make)"])
def test_a_generic_model_that_is_parametrised_at_run_time_arrives(crossed, kind, argument, value):
    printed = crossed(f"""
        from typing import Generic, Literal, TypeVar
        from pydantic import BaseModel
        T = TypeVar("T")
        class Reply(BaseModel): ...
        class Order(BaseModel):
            id: int
        class Parsed(Reply, Generic[T]):
            parsed: T
        def make():
            return Parsed[{argument}](parsed={value})
        schema = Catalog([]).{kind}
    """)
    assert printed.startswith("Parsed[") and printed.endswith("True"), printed


@dataclass
class Order:
    total: float
    count: int = 0


def test_a_steps_value_needs_no_annotation_and_is_still_checked():
    step = Catalog([]).step_schema(lambda: None)
    assert step.decode(step.encode([Order(1.5)], LIMIT).data, 1) == [Order(1.5)]
    with pytest.raises(SchemaError, match="expected float"):
        step.encode(Order("much"), LIMIT)


def test_a_step_is_refused_a_class_that_it_defines():
    def work():
        @dataclass
        class Inner: ...

        return Inner()

    with pytest.raises(SerializationError, match="top of a module"):
        Catalog([]).step_schema(work).encode(work(), LIMIT)


def test_a_step_may_return_a_class_made_at_run_time_only_if_it_was_not_the_one_to_make_it():
    def parse(kind=None):
        return (kind or create_model("MadeInside", id=int))(id=1)

    catalog = Catalog([])
    for name in ("First", "Second"):
        kind = create_model(name, id=int)
        assert catalog.step_schema(parse, [kind]).encode(parse(kind), LIMIT)
    with pytest.raises(SerializationError, match="made by a function"):
        catalog.step_schema(parse).encode(parse(), LIMIT)


def test_a_step_is_refused_an_exception_that_only_it_imports(crossed, tmp_path):
    (tmp_path / "vendor/lazy.py").write_text("class Reply(Exception): ...")
    assert "import it at the top" in crossed(f"{LAZY}\n    schema = Catalog([]).step_schema(make)")


def test_what_an_sdks_object_cannot_carry_is_refused_with_advice():
    from openai.types.chat import ChatCompletionMessage as Message

    with pytest.raises(SerializationError, match="top of a module"):
        encode(Message.construct(parsed=create_model("Local")()))
    with pytest.raises(SerializationError, match=r"the ChatCompletionMessage that holds it; store"):
        encode([Message.construct(client=object())])


def test_an_sdk_may_keep_one_name_as_a_field_and_as_an_extra():
    from openai.types.chat import ChatCompletionMessage as Message

    message = Message.construct(content="field")
    message.__pydantic_extra__["content"] = "extra"
    back = cross(message)
    assert (back.content, back.model_extra) == ("field", {"content": "extra"})


def test_functions_with_equal_code_keep_their_own_classes(monkeypatch):
    source = "import dataclasses\n@dataclasses.dataclass\nclass Item: ...\ndef get() -> Item: ...\n"
    catalog = Catalog([])
    for name in ("first_shop", "second_shop"):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        exec(source, vars(module))
        data = catalog.step_schema(module.get).encode(module.Item(), LIMIT).data
        assert type(Catalog([]).step_schema(module.get).decode(data, 1)) is module.Item


@attrs.define
class Slotted:
    name: str
    _orders: list[Order] = attrs.Factory(list)

    def __attrs_post_init__(self):
        self.name += "!"


@attrs.frozen(slots=False, cache_hash=True)
class Hashed:
    name: str = attrs.field(converter=lambda name: f"<{name}>")


class Struct(msgspec.Struct, kw_only=True):
    name: str
    orders: list[Order] = []
    note: str | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self):
        self.name += "!"


class Tag(str):
    def __new__(cls, first, second):
        return super().__new__(cls, first + second)


class Basket(dict):
    pass


def basket():
    made = Basket(a=Tag("x", "y"))
    made.owner = "Ada"
    return made


@pytest.mark.parametrize(
    "value",
    [Slotted("a", [Order(1)]), Hashed("a"), Struct(name="a", orders=[Order(1)]), basket()],
    ids=lambda value: type(value).__name__,
)
def test_attrs_msgspec_and_subclasses_of_built_ins_arrive_without_their_code(value):
    back = cross(value, type(value), types=[Tag])
    assert (type(back), back, repr(back)) == (type(value), value, repr(value))
    assert getattr(back, "owner", None) == getattr(value, "owner", None)


def test_their_fields_are_checked():
    for value in (Slotted("a", [1]), Struct(name="a", orders=[1])):
        with pytest.raises(SchemaError, match="expected Order"):
            encode(value, type(value))


def test_a_numpy_number_passes_for_the_declared_one():
    back = cross(Order(np.float32(0.5), np.int64(2)), Order)
    assert (type(back.total), type(back.count)) == (np.float32, np.int64)
    with pytest.raises(SchemaError, match="expected int, found float32"):
        encode(Order(1, np.float32(2)), Order)


class Picture:
    def __init__(self, data):
        self.data = data


class Png(Picture): ...


def test_a_registered_pair_serves_a_subclass_or_says_why_not():
    assert type(cross(Png(b"x"), customs={Picture: (lambda p: p.data, Png)})) is Png
    family = {Picture: (lambda p: p.data, Picture)}
    with pytest.raises(SerializationError, match="register the subclass"):
        encode(Png(b"x"), customs=family)
    assert type(cross(Png(b"x"), customs=family | {Png: (lambda p: p.data, Png)})) is Png


def test_a_renamed_classs_message_points_to_a_migration_that_works():
    @dataclass
    class Purchase:
        total: float
        count: int = 0

    data = encode([Order(1)], list[Order])
    with pytest.raises(Refused, match="add a migration"):
        schema(list[Purchase]).decode(data, 1)
    renamed = schema(list[Purchase], version=2)
    renamed.migrations[1] = lambda old: old
    assert renamed.decode(data, 1) == [Purchase(1)]


def test_an_sdks_object_comes_through_a_migration_as_it_was():
    from openai.types.chat.chat_completion import Choice

    choice = Choice.construct(finish_reason="eos", index="0", message={"role": "robot"})
    del choice.logprobs
    newer = schema(dict[str, Choice], version=2)
    newer.migrations[1] = lambda old: {"new": old["old"]}
    back = newer.decode(encode({"old": choice}, dict[str, Choice]), 1)
    assert vars(back["new"]) == vars(choice)


class Graph(TypedDict):
    question: str
    verdict: Literal["yes", "no"]


class GraphModel(BaseModel):
    question: str
    verdict: Literal["yes", "no"]


@pytest.mark.parametrize("hint", [Graph, GraphModel])
def test_a_partial_state_may_lack_keys_and_is_otherwise_checked(hint):
    partial, state = Catalog([]).schema(hint, partial=True), {"question": "?", "__interrupt__": []}
    assert partial.decode(partial.encode(state, LIMIT).data, 1) == state
    for wrong in ({"verdict": "maybe"}, {"qeustion": "?"}, ["?"]):
        with pytest.raises(SchemaError):
            partial.encode(wrong, LIMIT)
    with pytest.raises(SchemaError):
        encode(state, hint)


def doubled(wrap, state: Any = 0):
    for _ in range(60):
        state = wrap(state)
    return state


@pytest.mark.parametrize(
    "make",
    [
        lambda: [{"k" * 100_000: 1}] * 100_000,
        lambda: [1 << 800_000] * 100_000,
        lambda: [[0.5] * 1000] * 60_000,
        lambda: {(number, 1 << 8_000_000) for number in range(100)},
        lambda: [pd.DataFrame({"a": [1]})] * 1_000_000,
        lambda: np.broadcast_to(1.0, (10**6, 10**6)),
        lambda: doubled(lambda s: [s, s]),
        lambda: doubled(lambda s: {"a": s, 1: s}),
        lambda: doubled(lambda s: (s, s)),
        lambda: doubled(lambda s: Order(s, s)),
        lambda: doubled(lambda s: types.SimpleNamespace(a=s, b=s)),
    ],
)
def test_a_small_value_that_expands_without_limit_is_too_large(make):
    with pytest.raises(TooLarge):
        encode(make(), types=[Order])


def test_a_large_shared_value_arrives_as_copies_and_still_counts_its_depth():
    shared = [(number,) for number in range(3000)]
    back = cross([shared, shared])
    assert back == [shared, shared] and back[0] is not back[1]
    deep = shared
    for _ in range(98):
        deep = [deep]
    with pytest.raises(SerializationError, match="100 levels"):
        encode([shared, deep])


@pytest.mark.parametrize("bound", [date(2030, 1, 2), timedelta(days=1)])
def test_a_limit_may_be_a_date_or_a_duration(bound):
    hint = Annotated[type(bound), Field(ge=bound)]
    assert cross(bound, hint) == bound
    with pytest.raises(SchemaError, match="greater than or equal"):
        encode(bound - timedelta(days=1), hint)


@pytest.mark.parametrize(
    ("cls", "limits", "value"),
    [
        (Decimal, {"le": 99.99}, Decimal("99.99")),
        (Decimal, {"multiple_of": 0.01}, Decimal("5.00")),
        (Decimal, {"allow_inf_nan": True}, Decimal("Infinity")),
        (Decimal, {"max_digits": 4, "decimal_places": 2}, Decimal("10.50")),
        (float, {"allow_inf_nan": True}, 3),
        (datetime, {"ge": datetime(2020, 1, 1)}, datetime(2030, 1, 1, tzinfo=UTC)),
        (str, {"pattern": re.compile("^abc$", re.IGNORECASE)}, "ABC"),
        (str, {"max_length": 3}, "a\ud83d"),
    ],
)
def test_a_limit_takes_what_pydantic_takes(cls, limits, value):
    assert cross(value, Annotated[cls, Field(**limits)]) == value
