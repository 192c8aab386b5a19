"""Steps that leave writes uncommitted, on PostgreSQL and Redis."""

import pytest

from tests.support.callers import POSTGRES_KINDS, kinds
from tests.support.joined_contract import ForeignContract, JoinedContract

pytestmark = pytest.mark.embedded


@pytest.mark.stores("postgres")
class TestPostgres(JoinedContract):
    kind = kinds(*POSTGRES_KINDS)


@pytest.mark.stores("redis")
class TestRedis(ForeignContract):
    kind = kinds("pipeline", "async_pipeline")
