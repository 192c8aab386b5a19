"""The line that sums up an error, in a dead letter and in a log."""

import json

import pytest

from handoff_mq.records.history import MAX_DETAIL
from handoff_mq.steps.failures import describe, headline, locate


class Unspeakable(Exception):
    def __str__(self):
        raise RuntimeError


class BadNotes(Exception):
    @property
    def __notes__(self):
        raise RuntimeError


def raised(error):
    try:
        raise error
    except BaseException as caught:
        return caught


def noted(error):
    error.add_note("a note")
    return error


def group(*errors):
    return BaseExceptionGroup("unhandled errors in a TaskGroup", errors)


@pytest.mark.parametrize(
    ("error", "summary"),
    [
        (ValueError(), "ValueError"),
        (ValueError("\n  first\nsecond"), "ValueError: first"),
        (noted(ValueError("bad")), "ValueError: bad"),
        (json.JSONDecodeError("no", "", 0), "json.decoder.JSONDecodeError: no: line 1 column 1"),
        (SyntaxError("bad", ("tool.py", 3, 1, "x =")), "SyntaxError: bad (tool.py, line 3)"),
        (SyntaxError("bad", ("tool.py", 3, "x", 5)), "SyntaxError: bad (tool.py, line 3)"),
        (Unspeakable(), f"{__name__}.Unspeakable: <its __str__ raised RuntimeError>"),
        (BadNotes("bad"), f"{__name__}.BadNotes: bad"),
        (group(noted(ValueError("a\nb"))), "ExceptionGroup: ValueError: a"),
        (group(SystemExit(2), OSError()), "BaseExceptionGroup: SystemExit: 2; OSError"),
        (group(Unspeakable()), "ExceptionGroup: Unspeakable: <its __str__ raised RuntimeError>"),
        (
            group(OSError("a"), group(KeyError(1), group(OSError("a"), OSError("b")))),
            "ExceptionGroup: 3 x OSError: a | b; KeyError: 1",
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_first_line_says_what_happened_and_the_traceback_follows(error, summary):
    first, _, rest = describe(raised(error)).partition("\n")
    assert first.removesuffix(" (char 0)") == summary and "in raised" in rest


def test_a_vast_group_has_a_short_summary_that_a_list_shows_whole():
    kinds = [type(f"ProviderIsOverloadedError{n}", (Exception,), {}) for n in range(50)]
    error = group(*(kind(f"{n} " * 999) for kind in kinds for n in range(20)))
    for _ in range(2000):
        error = group(error)
    detail = describe(error)
    assert len(detail) <= MAX_DETAIL
    for line in (headline(detail), locate(error)):
        assert "20 x ProviderIsOverloadedError4" in line and line.endswith("; and 900 more")


def test_a_log_gets_the_place_of_each_error_in_a_group_and_none_of_their_text():
    error = ExceptionGroup("secret", [group(raised(KeyError("secret"))) for _ in range(2)])
    place = f"{__file__}:{error.exceptions[0].exceptions[0].__traceback__.tb_lineno}"
    assert locate(error) == f"ExceptionGroup: 2 x KeyError at {place}"
