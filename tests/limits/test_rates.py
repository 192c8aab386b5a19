"""How limits are declared, and the arithmetic of their windows."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handoff_mq import ConfigError, RetryAfter
from handoff_mq.limits.rules.usage import Rate, Window, parse_rate


@pytest.mark.parametrize(
    ("text", "most", "period_ms"),
    [
        *[(t, 500, 60_000) for t in ("500/min", " 500 / Minute ", "500 per minute", "500/m")],
        *[(t, 90_000, 60_000) for t in ("90k/min", "90,000/min", "90_000/60s", "90 000/MIN")],
        ("1.5M/day", 1_500_000, 86_400_000),
        ("5/10s", 5, 10_000),
        ("0.5/sec", 1, 2000),
        ("8.33/s", 8, 961),
    ],
)
def test_a_rate_is_read_as_people_write_it(text, most, period_ms):
    assert parse_rate(text, "rate") == (most, period_ms)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *[({"rate": bad}, "such as '500/min'") for bad in (500, "500", "1,5/s", "5/month", "-1/s")],
        ({"rate": "5/0s"}, "such as '500/min'"),
        ({"tokens": "1.000/min"}, "may mark thousands"),
        ({"rate": "0/s"}, "more than nothing"),
        ({"concurrency": 0}, "concurrency"),
    ],
)
def test_a_wrong_limit_names_its_cause(mq, options, cause):
    with pytest.raises(ConfigError, match=cause):
        mq.limit("api", **options)


def test_a_request_that_could_never_fit_is_refused(mq):
    limit = mq.limit("llm", tokens="1000/min")
    with pytest.raises(ConfigError, match=r"1,001 tokens could never start.*allows 1,000 in 1m"):
        limit.tokens(1001)
    for estimate in (-1, "5", float("nan"), None):
        with pytest.raises(ConfigError, match="a number of tokens"):
            limit.tokens(estimate)
    with pytest.raises(ConfigError, match="counts no tokens"):
        mq.limit("api", rate="1/s").tokens(1)
    with pytest.raises(ConfigError, match="with other numbers"):
        mq.limit("llm", tokens="2000/min")
    with pytest.raises(ConfigError, match=r"a limit from mq\.limit"):
        RetryAfter(1, "llm")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 20), st.integers(0, 30)), min_size=100, max_size=400))
def test_no_period_ever_holds_more_than_the_limit(requests):
    rate, window, now, taken = Rate(400, 1000), Window(), 0, []
    for amount, gap in requests:
        window.move_to(now := now + gap, rate)
        window.move_to(now := window.room_at(amount, rate, now), rate)
        assert window.room_at(amount, rate, now) == now
        window.add(now, amount)
        taken.append((now, amount))
        assert sum(n for at, n in taken if at > now - 1000) <= 400


@pytest.mark.parametrize("actual", [30, 110, 900, 25_000])
def test_wrong_estimates_come_to_the_limit_in_the_long_run(actual):
    rate, window, now, steps = Rate(1000, 60_000), Window(), 0, 2000
    for _ in range(steps):
        window.move_to(now := window.room_at(100, rate, now), rate)
        window.add(now, 100)
        window.correct(now, actual - 100, rate, now)
    assert 0.9 < steps * actual / (now / 60_000 + 1) / 1000 < 1.01
