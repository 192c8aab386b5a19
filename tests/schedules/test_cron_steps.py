"""A cron step counts within its field, so one that is longer cannot mean what it says."""

import pytest

from handoff_mq import ConfigError, HandoffMQ


def declare(expression):
    return HandoffMQ().channel("c").schedule(expression)(declare_nothing)


def declare_nothing(at):
    return 0


@pytest.mark.parametrize("expression", ["*/90 * * * *", "0 */48 * * *", "*/120 * * * * *"])
def test_a_step_that_is_longer_than_its_field_is_refused(expression):
    with pytest.raises(ConfigError, match="too often"):
        declare(expression)


@pytest.mark.parametrize("expression", ["*/60 * * * *", "0 */24 * * *", "*/45 * * * * *"])
def test_a_step_within_its_field_is_taken(expression):
    assert declare(expression) is declare_nothing
