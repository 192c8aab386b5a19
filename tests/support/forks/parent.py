"""Imports the library once, then forks a program for each request on its standard input."""

import gc
import importlib
import json
import os
import runpy
import socket
import sys

import typer

from handoff_mq.cli import app

IMPORTED_ON_FIRST_USE = (
    *(f"handoff_mq.store.{kind}.store" for kind in ("postgres", "redis", "sqlite")),
    *("handoff_mq.brokers.rabbitmq", "pyfastcdc", "tenacity", "uvloop", "zstandard"),
)


def fork_for_each_request():
    """Returns only in a fork. That is an orphan, for the test process to adopt."""
    with socket.socket(fileno=os.dup(0)) as line:
        while True:
            request, streams, _, _ = socket.recv_fds(line, 1 << 20, 3)
            if not request:
                sys.exit()
            reading, writing = os.pipe()
            if not (between := os.fork()):
                if not (pid := os.fork()):
                    for number, stream in enumerate(streams):
                        os.dup2(stream, number)
                    close(reading, writing, *streams)
                    return json.loads(request)
                os.write(writing, b"%d" % pid)
                os._exit(0)
            os.waitpid(between, 0)
            close(writing, *streams)
            line.send(os.read(reading, 20))
            close(reading)


def close(*descriptors):
    for descriptor in descriptors:
        os.close(descriptor)


def run(arguments, folder, environment):
    """As `python -m module ...` or `python file ...` would. Returns the program's globals."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = [folder, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        return runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    sys.argv = arguments
    return runpy.run_path(arguments[0], run_name="__main__")


for name in IMPORTED_ON_FIRST_USE:
    importlib.import_module(name)
typer.main.get_command(app)  # has imports of its own
gc.freeze()  # or each fork's collector would touch, and so copy, every page
kept_until_exit = run(*fork_for_each_request())
