"""Steps that leave writes uncommitted, on SQLite."""

import pytest

from tests.support.callers import SQLITE_KINDS, Kind
from tests.support.joined_contract import ForeignContract, JoinedContract


def with_a_table(name, url):
    kind = Kind(name, url, "business")
    kind.create_table()
    return kind


class TestTheStoresDatabase(JoinedContract):
    @pytest.fixture(params=SQLITE_KINDS)
    def kind(self, request, store_url):
        return with_a_table(request.param, store_url)


class TestAnotherDatabase(ForeignContract):
    @pytest.fixture(params=SQLITE_KINDS)
    def kind(self, request, tmp_path):
        return with_a_table(request.param, f"sqlite:///{tmp_path}/shop.db")
