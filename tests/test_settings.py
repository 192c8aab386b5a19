import pickle
from datetime import timedelta

import pytest

import handoff_mq
from handoff_mq import ConfigError, HandoffError, HandoffMQ, KeyConflict, TooLarge
from handoff_mq.records.durations import to_ms


def test_an_argument_beats_the_environment_which_beats_the_default(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HANDOFF_MQ_LEASE", "2m")
    monkeypatch.setenv("HANDOFF_MQ_PACK", "3")
    monkeypatch.setenv("HANDOFF_MQ_MAX_STATE_BYTES", "2 MiB")
    settings = HandoffMQ(pack=5)._engine.settings
    assert (settings.lease_ms, settings.pack, settings.max_state_bytes) == (120_000, 5, 2 << 20)
    assert (settings.store, settings.broker) == (f"sqlite:///{tmp_path}/handoff_mq.db", "embedded")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"store": "mysql://me:hunter2@db/x"}, "store must start with"),
        ({"store": "sqlite:///:memory:"}, "must name a file"),
        ({"broker": "kafka://me:hunter2@broker"}, "broker must be"),
        ({"namespace": 'x"; --'}, "namespace is up to 40"),
        ({"lease": 0}, "lease must be longer"),
        ({"pack": True}, "pack must be a whole number"),
        ({"types": int}, "list of classes"),
    ],
)
def test_a_wrong_setting_is_named_without_its_password(settings, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        HandoffMQ(**settings)
    assert "hunter2" not in str(raised.value)


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("HANDOFF_MQ_RETENTION", "forever")
    with pytest.raises(ConfigError, match="HANDOFF_MQ_RETENTION must be a duration"):
        HandoffMQ()


@pytest.mark.parametrize(
    ("duration", "ms"),
    [
        (0.25, 250),
        (timedelta(minutes=1), 60_000),
        ("90", 90_000),
        (" 1H 30 min ", 5_400_000),
        ("1 day, 2 hours and 1.5s", 93_601_500),
    ],
)
def test_durations_as_people_write_them(duration, ms):
    assert to_ms(duration, "ttl") == ms


@pytest.mark.parametrize("duration", ["", "5x", "-1s", "1,5s", "1:30", float("nan"), 1e99, True])
def test_what_is_no_duration_is_refused(duration):
    with pytest.raises(ConfigError, match="ttl must be a duration"):
        to_ms(duration, "ttl")


def test_errors_share_a_base_and_cross_processes():
    exported = [getattr(handoff_mq, name) for name in handoff_mq.__all__]
    errors = [cls for cls in exported if isinstance(cls, type) and issubclass(cls, Exception)]
    assert len(errors) == 16 and all(issubclass(cls, HandoffError) for cls in errors)
    for error in (KeyConflict("c", "k"), TooLarge("state", 2, 1, "max_state_bytes")):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
