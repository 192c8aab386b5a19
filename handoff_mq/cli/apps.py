"""Finds the application's `HandoffMQ` from `module:attribute`."""

import importlib
import os
import sys

from handoff_mq.errors import ConfigError
from handoff_mq.mq import HandoffMQ


def load_app(spec: str) -> HandoffMQ:
    path, _, attribute = spec.strip().partition(":")
    name = path.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not all(name.split(".")):
        raise ConfigError(f"APP is module:attribute, such as agents:mq, not {spec!r}")
    sys.path.insert(0, os.getcwd())
    try:
        found: object = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # it is the application's own import that fails, and its traceback will help
        raise ConfigError(f"there is no module {name!r} in {os.getcwd()} or on the path") from None
    for part in (attribute or "mq").split("."):
        if not hasattr(found, part):
            raise ConfigError(f"{name} has no attribute {attribute or 'mq'!r}")
        found = getattr(found, part)
    if not isinstance(found, HandoffMQ):
        raise ConfigError(f"{spec} is a {type(found).__name__}, not a HandoffMQ")
    return found
