"""Private Redis, PostgreSQL, PgBouncer and RabbitMQ servers on free loopback ports."""

from integration.servers.kinds import PgBouncer, Postgres, RabbitMQ, Redis
from integration.servers.programs import Missing, find

__all__ = ["Missing", "PgBouncer", "Postgres", "RabbitMQ", "Redis", "find"]
