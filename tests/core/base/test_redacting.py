"""Which settings are secrets, and what sets one environment apart from another."""

import functools

import gymnasium as gym
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hookrl import without_secrets
from hookrl.core.envs.ids import EnvId
from hookrl.core.envs.names import certainly_differ, identify

S = "<secret>"


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ({"api_key": "abc", "size": 3}, {"api_key": S, "size": 3}),
        ({"apiKey": "a", "X-Auth-Token": "b"}, {"apiKey": S, "X-Auth-Token": S}),
        ({"broker_key": "K-77", "password": 1234}, {"broker_key": S, "password": S}),
        ({"aws_access_key_id": "a", "token": "b"}, {"aws_access_key_id": S, "token": S}),
        ({"db": [{"host": "h", "pwd": "p"}]}, {"db": [{"host": "h", "pwd": S}]}),
        ({"auth": ["me", "p"]}, {"auth": [S, S]}),
        ([["Authorization", "Token a-1-b-2"]], [["Authorization", S]]),
        ("postgresql://me:p@s/s@db:5432/x", f"postgresql://me:{S}@db:5432/x"),
        ("https://abc@feed.test/", f"https://{S}@feed.test/"),
        ("me:pw@db.test/x", f"me:{S}@db.test/x"),
        ("wss://feed.test/?a=1&apikey=abc&b=2", f"wss://feed.test/?a=1&apikey={S}&b=2"),
        ("Server=db;PWD=abc;", f"Server=db;PWD={S};"),
        ('{"secret": "a b"}', f'{{"secret": "{S}"}}'),
        ({"account": "sk-abcdefgh123"}, {"account": S}),
        ({"account": "aB3dE5gH7jK9mN1pQ3sT5vW7x"}, {"account": S}),
    ],
)
def test_secrets_are_hidden_wherever_they_are(given, stored):
    assert without_secrets(given) == stored == without_secrets(stored)


def test_ordinary_settings_stay():
    ordinary = {
        **{"is_slippery": False, "map_name": "8x8", "desc": ["S*F", "***"], "api_key": None},
        **{"obs_key": "Image2", "sort_key": "price", "filter_keys": ["a"], "has_key": True},
        **{"max_tokens": 4096, "token_budget": 100_000, "pad_token": "<pad>", "num_keys": 3},
        **{"rows_per_pass": 4096, "sig": [0.1, 0.2], "password_file": "/etc/p", "monkey": "B2"},
        **{"url": "http://host:8080/a@b?page=2", "store": "sqlite:///runs/mlflow.db"},
        **{"commit": "e542b1c0a9d8e7f6e542b1c0a9d8e7f6e542b1c0", "task": "task-reach-left"},
        "message": "--set takes key=value",
    }
    assert without_secrets(ordinary) == ordinary


@given(
    st.text(st.characters(exclude_categories=["Z", "C"]), min_size=1).filter(lambda x: x[0] > "9")
)
def test_any_password_in_a_url_is_hidden(password):
    assert without_secrets(f"mysql://me:{password}@db/runs") == f"mysql://me:{S}@db/runs"


class Shop(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, level=None, account=None):
        self.level, self.account = level, account


def closure(level, account):
    return lambda: Shop(level, account)


def registered(level, api_key):
    return lambda: gym.make("Shop-v0", level=level, api={"account": api_key})


@pytest.mark.parametrize(
    "make", [closure, Shop, lambda *x: functools.partial(Shop, *x), registered]
)
def test_a_setting_tells_environments_apart_a_key_does_not_and_neither_is_shown(make, monkeypatch):
    def entry(level, api):
        return Shop(level)

    spec = gym.envs.registration.EnvSpec("Shop-v0", entry, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, spec.id, spec)

    def identity(*arguments):
        env = make(*arguments)
        return identify(env, env() if callable(env) else env)

    easy = identity("easy", "first-key-123")
    assert easy == identity("easy", "second-key-456")
    others = [identity(x, "first-key-123") for x in ("hard", 2, "EUR/USD", "2024-01-31T09:30")]
    assert len({other.name for other in others}) == 4
    for other in others:
        assert other.name != easy.name and certainly_differ(easy.traits, other.traits)
    assert "easy" not in str(easy) and "first" not in str(easy)


def test_one_environment_that_is_given_in_two_ways_is_not_taken_for_two():
    def factory():
        return gym.make("FrozenLake-v1", map_name="8x8")

    ways = [EnvId("FrozenLake-v1", {"map_name": "8x8"}), factory(), factory]
    first, *others = (identify(each, factory()).traits for each in ways)
    assert others == [first, first] and certainly_differ(first, identify("FrozenLake-v1").traits)
    traits = [identify(each, Shop()).traits for each in (Shop, Shop(), closure(None, None))]
    assert not any(certainly_differ(one, other) for one in traits for other in traits)
