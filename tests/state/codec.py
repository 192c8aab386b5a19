"""A sender and a receiver that share nothing but bytes."""

from handoff_mq.state.allowlist import Custom
from handoff_mq.state.catalog import Catalog

LIMIT = 64 << 20


def schema(hint=None, *, types=(), version=1, customs=None):
    catalog = Catalog(types)
    catalog.customs |= {cls: Custom(*pair) for cls, pair in (customs or {}).items()}
    return catalog.schema(hint, version)


def encode(state, hint=None, **options):
    return schema(hint, **options).encode(state, LIMIT).data


def cross(state, hint=None, **options):
    return schema(hint, **options).decode(encode(state, hint, **options), 1)
