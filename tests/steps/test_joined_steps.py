"""Steps that leave writes uncommitted, on SQLite."""

import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, scoped_session, sessionmaker

from tests.support.callers import SQLITE_KINDS, Kind
from tests.support.joined_contract import ForeignContract, JoinedContract
from tests.support.servers import sql
from tests.support.waiting import result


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


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    id: Mapped[int] = mapped_column(primary_key=True)
    cents: Mapped[int]


@pytest.mark.parametrize("through", ["a row", "a scoped session"])
async def test_the_session_behind_a_row_or_a_registry_is_found(mq, store_url, through):
    Base.metadata.create_all(engine := create_engine(store_url))
    channel, sessions = mq.channel("c"), scoped_session(sessionmaker(engine))
    sql(store_url, "INSERT INTO accounts VALUES (1, 0)")

    def credit(account):
        account.cents += 5

    @channel.consumer(backoff=0)
    def handle(_, ctx):
        with sessions() as session:
            if through == "a row":
                ctx.step("credit", credit, session.get(Account, 1))
            else:
                ctx.step("credit", lambda: credit(sessions.get(Account, 1)))
            if ctx.attempt == 1:
                raise ConnectionError
            session.commit()

    async with mq.running():
        await result(await channel.send(0))
    assert sql(store_url, "SELECT cents FROM accounts") == [(5,)]
