"""The URLs that providers and other libraries print either connect or are refused by name."""

import re
import socket
import traceback
from urllib.parse import quote

import asyncpg
import pytest

from handoff_mq import ConfigError
from handoff_mq.store.postgres.pool import PostgresPool
from integration import servers
from integration.conftest import require
from integration.servers.process import free_port
from tests.support.waiting import result

pytestmark = [pytest.mark.stores("postgres"), pytest.mark.embedded]


class TlsPostgres(servers.Postgres):
    """It has a self-signed certificate for 127.0.0.1, and a Unix socket."""

    def prepare(self):
        super().prepare()
        self.certificate = self.folder / "data/server.crt"
        self.run(
            *("openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=test"),
            *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "data/server.key"),
            *("-out", self.certificate),
        )
        self._options = ("ssl=on", "shared_buffers=16MB", f"unix_socket_directories={self.folder}")


@pytest.fixture(scope="module")
def tls():
    with require(TlsPostgres) as server:
        yield server


async def ask(url, sql):
    pool = PostgresPool(url)
    try:
        return [row[0] for row in await pool.fetch(sql)]
    finally:
        await pool.close()


async def refusal(url):
    with pytest.raises(ConfigError) as raised:
        await ask(url, "SELECT 1")
    whole = "".join(traceback.format_exception(raised.value))
    assert "secret" not in whole
    assert whole.count("Traceback") == 1
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    "query",
    [
        "connect_timeout=10&keepalives=1&keepalives_idle=30&tcp_user_timeout=9000",
        "gssencmode=disable&channel_binding=prefer&sslmode=prefer&application_name=a+b",
        "ssl=false&prepared_statement_cache_size=0&statement_cache_size=0",
        "schema=public&pgbouncer=true&connection_limit=1&pool_timeout=0&supa=base-pooler.x",
        "currentSchema=public&sslaccept=accept_invalid_certs&connection_limit=1",
    ],
)
async def test_a_handoff_is_sent_directly_and_through_a_pooler(
    make_mq, store_url, pgbouncer_server, query
):
    for url in (store_url, pgbouncer_server.url):
        mq = make_mq(store=f"{url}?{query}".replace("://", "+asyncpg://"))
        assert await (await mq.channel("c").send(1)).status()


@pytest.mark.parametrize(
    ("query", "is_encrypted"),
    [
        ("sslmode=require", True),
        ("sslmode=no-verify", True),
        ("ssl=require&sslmode=disable", True),
        ("ssl=true&sslmode=require", True),
        ("ssl=true&sslrootcert={ca}", True),
        ("sslmode=verify-full&sslrootcert={ca}", True),
        ("sslaccept=strict&sslcert={ca}", True),
        ("ssl=false", False),
    ],
)
async def test_tls_is_used_as_asked(tls, query, is_encrypted):
    url = f"{tls.url}?{query.format(ca=tls.certificate)}"
    sql = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
    assert await ask(url, sql) == [is_encrypted]


async def test_the_system_s_authorities_are_trusted(tls, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tls.certificate))
    for query in ("sslrootcert=system", "sslmode=verify-full"):
        assert await ask(f"{tls.url}?{query}", "SELECT 1") == [1]


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("sslmode=verify-full", "certificate check: self.signed"),
        ("ssl=true", "certificate check"),
        ("sslmode=require&sslaccept=strict", "certificate check"),
        ("sslmode=require&sslrootcert=system", "certificate check"),
        ("sslmode=verify-ca&sslrootcert=/missing.pem", "sslrootcert=/missing.pem"),
        (f"sslmode=verify-ca&sslrootcert={__file__}", "check sslmode, sslrootcert"),
        ("sslmode=require&channel_binding=require", "channel_binding.*sslmode=verify-full"),
        ("gssencmode=require", "gssencmode"),
        ("sslidentity=me.p12&sslpassword=secret", "sslidentity"),
        ("require_auth=scram-sha-256", "require_auth"),
        ("sslmode=always", "sslmode"),
        ("target_session_attrs=standby", "target_session_attrs"),
        ("connect_timeout=soon", "connect_timeout"),
        ("keepalives_count=100000", "keepalives"),
        ("colour=blue&application_name=me@home&password=secret", "colour"),
        ("options=-c%20colour%3Dblue", "colour"),
        ("statement_timeout=soon", "statement_timeout"),
        ("schema=absent", 'no schema "absent"'),
    ],
)
async def test_a_parameter_that_cannot_be_honoured_is_named(tls, query, words):
    assert re.search(words, await refusal(f"{tls.url}?{query}"))


async def test_other_mistakes_are_named(store_url, pgbouncer_server):
    assert "does not offer TLS" in await refusal(f"{store_url}?sslmode=require")
    for url in (store_url, pgbouncer_server.url):
        assert "colour" in await refusal(f"{url}?colour=blue")
        assert "authentication failed" in await refusal(url.replace("secret", "secret2"))
        assert "authentication failed" in await refusal(url.replace("test:", "nobody:"))
        assert '"postgres2" does not exist' in await refusal(f"{url}2")
    assert "authentication failed" in await refusal(store_url.replace(":secret", ""))
    for password in ("secret/x", "1/secret", "secret#x", "secret?x", "secret?x=y", "[secret"):
        assert "percent-encode" in await refusal(store_url.replace("secret", password))


async def test_passwords_may_hold_any_character(tls):
    for role, password, typed in [
        ("escaped", "a/b?c#d@e%f[ é+", quote("a/b?c#d@e%f[ é+", safe="")),
        ("bare", "p@ss:w+rd,$&=!", "p@ss:w+rd,$&=!"),
    ]:
        await ask(tls.url, f"CREATE ROLE {role} LOGIN PASSWORD '{password}'")
        url = tls.url.replace("test:secret", f"{role}:{typed}")
        assert await ask(url, "SELECT current_user") == [role]


async def test_a_unix_socket_is_reached(tls):
    for rest in (
        f"/postgres?host={tls.folder}&port={tls.port}&keepalives_idle=5",
        f"{quote(str(tls.folder), safe='')}:{tls.port}/postgres",
    ):
        assert await ask(f"postgresql://test:secret@{rest}", "SELECT inet_server_port()") == [None]


async def test_prisma_s_way_of_naming_a_socket_is_understood(tls):
    port = free_port()
    (tls.folder / f".s.PGSQL.{port}").symlink_to(f".s.PGSQL.{tls.port}")
    url = f"postgresql://test:secret@localhost:{port}/postgres?host={tls.folder}"
    assert await ask(url, "SELECT inet_server_port()") == [None]


async def test_settings_reach_the_server_and_the_socket(store_url):
    pool = PostgresPool(
        f"{store_url}?options=-c%20work_mem%3D7MB&application_name=me&keepalives_count=3"
    )
    async with pool.connection() as db:
        assert await db.fetchval("SHOW work_mem") == "7MB"
        assert await db.fetchval("SHOW application_name") == "me"
        link = db._transport.get_extra_info("socket")
        assert link.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert link.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT) == 3
    await pool.close()


@pytest.mark.parametrize("server", ["postgres_server", "pgbouncer_server"])
async def test_the_tables_go_in_the_schema(request, server, app, make_mq, store_url, namespace):
    schema = f"My {namespace}"
    await ask(store_url, f'CREATE SCHEMA "{schema}"')
    url = request.getfixturevalue(server).url
    usual_path = await ask(url, "SHOW search_path")
    app.write('mq.channel("c").consumer(lambda state: state + 1)')
    app.configure(store=f"{url}?schema={quote(schema)}")
    await app.worker()
    mq = make_mq(store=f"{url}?schema={quote(schema)}")
    channel = mq.channel("c")
    assert await result(await channel.send(1)) == 2
    db = await asyncpg.connect(store_url)
    async with db.transaction():
        sent = await channel.send(2, tx=db)
    await db.close()
    assert await result(sent) == 3
    homes = f"SELECT schemaname FROM pg_tables WHERE tablename = '{namespace}_records'"
    assert await ask(store_url, homes) == [schema]
    assert await ask(url, "SHOW search_path") == usual_path


async def test_a_mistake_ends_a_worker_with_one_line_and_fails_doctor(app, tls):
    app.write('mq.channel("c").consumer(lambda state: state)')
    app.configure(store=f"{tls.url}?sslmode=verify-full")
    worker, doctor = app.start("worker", "app:mq"), app.start("doctor")
    for process in (worker, doctor):
        assert await app.exit_code(process)
        assert "failed the certificate check" in app.output(process)
        assert "Traceback" not in app.output(process)
    assert app.output(worker).count("certificate check") == 1
