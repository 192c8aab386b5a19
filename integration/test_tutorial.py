"""The tutorial's last part: the same files and commands, on PostgreSQL and RabbitMQ."""

import pytest

from tests.support import tutorial


@pytest.mark.stores("postgres")
@pytest.mark.new_interpreters
async def test_the_tutorial(app):
    await tutorial.run(app, "handoff-mq migrate")
    await tutorial.run(app, "handoff-mq doctor")
    await tutorial.follow(app)
