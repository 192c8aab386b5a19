"""How each server is configured: durable, and on loopback only."""

import json
import os
import signal
import socket
import subprocess
from urllib.request import Request, urlopen

from integration.servers.process import Server, free_port
from integration.servers.programs import cache_folder, find


class Redis(Server):
    def __init__(self, *options):
        self._program = find("redis-server")
        self._options = options
        super().__init__()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def command(self):
        durable = ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
        return [self._program, "--bind", "127.0.0.1", "--port", self.port, *durable, *self._options]

    def is_ready(self):
        if not super().is_ready():
            return False
        with socket.create_connection(("127.0.0.1", self.port)) as probe:
            probe.sendall(b"PING\r\n")
            return not probe.recv(100).startswith(b"-LOADING")


class Postgres(Server):
    refuses_root = True
    stop_signal = signal.SIGINT

    def __init__(self, *options):
        self._bin = find("initdb").resolve().parent
        self._options = options
        super().__init__()
        self.url = f"postgresql://test:secret@127.0.0.1:{self.port}/postgres"

    def prepare(self):
        (self.folder / "password").write_text("secret")
        # SCRAM's key stretching would be an eighth of the server's work in the tests.
        options = ["-U", "test", "--pwfile=password", "-A", "md5", "-E", "UTF8", "--no-locale"]
        self.run(self._bin / "initdb", "-D", "data", "--no-sync", *options)

    def command(self):
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "max_connections=300"]
        flags = [word for setting in (*settings, *self._options) for word in ("-c", setting)]
        return [self._bin / "postgres", "-D", "data", "-p", self.port, *flags]

    def is_ready(self):
        probe = [self._bin / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port)]
        return subprocess.run(probe, check=False).returncode == 0

    def kill(self):
        """PostgreSQL's own crash: no checkpoint, and no orphaned backends to hold up a restart."""
        self._end(signal.SIGQUIT)


class Standby(Postgres):
    def __init__(self, primary, *options):
        self._primary = primary
        super().__init__(*options)

    def prepare(self):
        copy = ["-d", self._primary.url, "-D", "data", "-R", "-c", "fast", "--no-sync"]
        self.run(self._bin / "pg_basebackup", *copy)


class PgBouncer(Server):
    refuses_root = True

    def __init__(self, postgres):
        self._program = find("pgbouncer")
        self._postgres = postgres
        super().__init__()
        self.url = f"postgresql://test:secret@127.0.0.1:{self.port}/postgres"

    def prepare(self):
        (self.folder / "users").write_text('"test" "secret"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self._postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = plain\nauth_file = users\npool_mode = transaction\n"
            "default_pool_size = 5\nmax_client_conn = 300\nserver_round_robin = 1\n"
            "server_login_retry = 1\n"
        )

    def command(self):
        return [self._program, "pgbouncer.ini"]


class RabbitMQ(Server):
    """`epmd_port` and `cookie` are shared by the nodes of a cluster."""

    def __init__(self, *settings, epmd_port=None):
        self._program = find("rabbitmq-server")
        self._settings = settings
        self._epmd = None
        self._has_own_epmd = epmd_port is None
        super().__init__()
        self.epmd_port = epmd_port or free_port()
        self.node = f"rabbit{self.port}@localhost"
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/"

    def prepare(self):
        folder, loopback = (
            self.folder,
            "-kernel inet_dist_use_interface {127,0,0,1} -start_epmd false",
        )
        lines = [f"listeners.tcp.1 = 127.0.0.1:{self.port}", *self._settings]
        (folder / "rabbitmq.conf").write_text("\n".join(lines) + "\n")
        (folder / "advanced.config").write_text("[{rabbit, [{channel_tick_interval, 500}]}].")
        (folder / "plugins").write_text("[].")
        (folder / "env.conf").touch()
        (folder / ".erlang.cookie").write_text(f"cookie{self.epmd_port}")
        (folder / ".erlang.cookie").chmod(0o400)
        control_port = str(free_port())
        if self._program.is_relative_to(cache_folder()):
            self.environment["PATH"] = f"{cache_folder() / 'bin'}{os.pathsep}{os.environ['PATH']}"
        self.environment |= {
            "HOME": str(folder),
            "LC_ALL": "C.UTF-8",
            "ERL_EPMD_PORT": str(self.epmd_port),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODENAME": self.node,
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_CONF_ENV_FILE": str(folder / "env.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder / "log"),
            "RABBITMQ_PID_FILE": str(folder / "pid"),
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                f"+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none {loopback}"
            ),
            "RABBITMQ_CTL_ERL_ARGS": loopback,
            "RABBITMQ_CTL_DIST_PORT_MIN": control_port,
            "RABBITMQ_CTL_DIST_PORT_MAX": control_port,
        }
        if self._has_own_epmd:
            self._epmd = self.spawn("epmd", "-address", "127.0.0.1", "-port", self.epmd_port)

    def command(self):
        (self.folder / "pid").unlink(missing_ok=True)  # a killed node leaves its number behind
        return [self._program]

    def pid(self):
        """The Erlang machine, which the start script only watches."""
        path = self.folder / "pid"
        return int(path.read_text()) if path.exists() else self.process.pid

    def control(self, *arguments, tool="rabbitmqctl"):
        command = [self._program.with_name(tool), "--quiet", *arguments]
        options = {"env": self.environment, "cwd": self.folder, "text": True, "timeout": 90}
        return subprocess.check_output(command, **options)

    def __exit__(self, *_):
        self.stop()
        if self._epmd:
            self._epmd.kill()
            self._epmd.wait()
        super().__exit__()


class S3(Server):
    """SeaweedFS, with one bucket."""

    stop_signal = signal.SIGKILL  # it takes its time otherwise

    def __init__(self):
        self._program = find("weed")
        super().__init__()
        self._ports = {"s3.port": self.port, "s3.port.grpc": free_port(), "s3.port.iceberg": 0}
        for part in ("master", "volume", "filer"):
            self._ports |= {f"{part}.port": free_port(), f"{part}.port.grpc": free_port()}
        endpoint = f"http://127.0.0.1:{self.port}"
        self.url = f"s3://test:secret@transit/copies?endpoint={endpoint}&region=us-east-1"

    def prepare(self):
        keys = [{"accessKey": "test", "secretKey": "secret"}]
        identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def command(self):
        options = self._ports | {
            "ip": "127.0.0.1",
            "dir": self.folder,
            "s3.config": "s3.json",
            "filer.localSocket": self.folder / "filer.sock",
            "s3.localSocket": self.folder / "s3.sock",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 50,
            "volume.minFreeSpace": 0,
        }
        return [self._program, "server", "-s3", *(f"-{k}={v}" for k, v in options.items())]

    def is_ready(self):
        if not super().is_ready():
            return False
        folder = f"http://127.0.0.1:{self._ports['filer.port']}/buckets/transit/ready"
        try:
            urlopen(Request(folder, b"ready", method="PUT"), timeout=20).close()
        except OSError:
            return False
        return True
