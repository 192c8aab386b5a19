"""Private Redis, PostgreSQL, PgBouncer, RabbitMQ and S3 servers on free loopback ports."""

from integration.servers.kinds import S3, PgBouncer, Postgres, RabbitMQ, Redis, Standby
from integration.servers.programs import Missing, find

__all__ = ["S3", "Missing", "PgBouncer", "Postgres", "RabbitMQ", "Redis", "Standby", "find"]
