"""The web console: server-rendered pages over `mq.admin`, with no outside assets."""

import socket
from collections.abc import Sequence

from handoff_mq.admin.api import Admin
from handoff_mq.engine import Engine
from handoff_mq.errors import ConfigError, HandoffError

try:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.types import ASGIApp

    from handoff_mq.console.guard import Guard, Sessions, is_loopback
    from handoff_mq.console.pages import Pages
    from handoff_mq.console.repairs import Repairs
    from handoff_mq.console.views import explain
except ModuleNotFoundError as error:
    raise ConfigError(f"the console needs {error.name}; install handoff-mq[console]") from None

__all__ = ["is_loopback", "listen", "make_app"]


def make_app(
    admin: Admin,
    engine: Engine,
    token: str | None,
    read_only_token: str | None,
    hosts: Sequence[str],
) -> ASGIApp:
    sessions = Sessions(engine.repository, token, read_only_token)
    routes = [*Pages(admin, engine).routes(), *Repairs(admin, engine).routes()]
    site = Starlette(routes=routes, exception_handlers={HandoffError: explain})
    return Guard(site, sessions, [hosts] if isinstance(hosts, str) else hosts)


async def listen(app: ASGIApp, host: str, port: int) -> None:
    """Serve the console until it is stopped.

    The access log is off, because the address of a search holds a key, which may be confidential.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    print(f"The console is at http://{f'[{host}]' if ':' in host else host}:{port}/", flush=True)
    config = uvicorn.Config(app, log_level="warning", access_log=False, lifespan="off")
    await uvicorn.Server(config).serve([listener])
