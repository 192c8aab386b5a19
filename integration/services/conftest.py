import pytest

from handoff_mq.relay import lost_messages
from handoff_mq.remote.rules import mirror


@pytest.fixture
def transit_url(request, tmp_path):
    kind = getattr(request, "param", "file")
    if kind == "file":
        return f"file://{tmp_path}/transit"
    url = request.getfixturevalue(f"{kind}_server").url
    return url[:-1] + "2" if kind == "redis" else url


@pytest.fixture
def service(make_mq, tmp_path, transit_url):
    def make(name, **settings):
        own = {"store": f"sqlite:///{tmp_path}/{name}.db", "service": name, "transit": transit_url}
        return make_mq(**own | {"signing_keys": ["shared" * 16]} | settings)

    return make


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(lost_messages, "SUSPECT_AFTER_MS", 300)
    monkeypatch.setattr(lost_messages, "_CHECK_SECONDS", 0.1)
    monkeypatch.setattr(mirror, "FIRST_QUESTION_MS", 200)
