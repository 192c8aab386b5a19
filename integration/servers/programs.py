"""Finds the server programs: in our cache folder, else on the machine, else from conda-forge.

TEST_SERVERS=machine leaves the cache out. TEST_SERVERS_CACHE moves it.
"""

import os
import shutil
import subprocess
from pathlib import Path

CONDA_PACKAGES = {
    "rabbitmq-server": "rabbitmq-server=4.2.5",
    "redis-server": "redis-server=8.8.0",
    "initdb": "postgresql=18.6",
    "weed": "seaweedfs=4.18",
    "docker-compose": "docker-compose=5.5.1",
}
DEBIAN_PACKAGES = {
    "rabbitmq-server": "rabbitmq-server",
    "redis-server": "redis-server",
    "initdb": "postgresql",
    "pgbouncer": "pgbouncer",
    "promtool": "prometheus",
    "chromium": "chromium",
}
IS_ROOT = os.geteuid() == 0


class Missing(Exception):
    pass


def cache_folder():
    if chosen := os.environ.get("TEST_SERVERS_CACHE"):
        return Path(chosen)
    # PostgreSQL will not run as root, and no other user can read root's home.
    base = "/var/cache" if IS_ROOT else os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
    return Path(base, "handoff_mq", "servers")


def _in_cache(program):
    return [cache_folder() / "lib/rabbitmq/sbin" / program, cache_folder() / "bin" / program]


def _on_machine(program):
    # Debian's wrappers in /usr/sbin switch user and folder, so the real scripts come first.
    postgres = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = [
        Path("/usr/lib/rabbitmq/bin"),
        *postgres,
        *map(Path, os.get_exec_path()),
        Path("/usr/sbin"),
    ]
    return [folder / program for folder in folders]


def find(program):
    places = _on_machine(program)
    if os.environ.get("TEST_SERVERS") != "machine":
        places = _in_cache(program) + places
    for path in places:
        if os.access(path, os.X_OK):
            return path
    ways = []
    if program in CONDA_PACKAGES:
        ways.append("install micromamba or conda and run `make test` again")
    if program in DEBIAN_PACKAGES:
        ways.append(f"install Debian's or Ubuntu's {DEBIAN_PACKAGES[program]} package")
    raise Missing(f"{program} is not installed; to run these tests, {', or '.join(ways)}")


def install(*, everything):
    """Without `everything`, only what the machine lacks."""

    def is_there(program):
        places = _in_cache(program) + ([] if everything else _on_machine(program))
        return any(path.exists() for path in places)

    wanted = [package for program, package in CONDA_PACKAGES.items() if not is_there(program)]
    if not wanted:
        return
    tool = shutil.which("micromamba") or shutil.which("conda")
    if tool is None:
        print(f"Neither micromamba nor conda is here to install {', '.join(wanted)}.")
        return
    verb = "install" if (cache_folder() / "conda-meta").exists() else "create"
    print(f"Installing {', '.join(wanted)} into {cache_folder()}", flush=True)
    channel = ["--override-channels", "-c", "conda-forge"]
    subprocess.run([tool, verb, "-y", "-q", "-p", cache_folder(), *channel, *wanted], check=True)
