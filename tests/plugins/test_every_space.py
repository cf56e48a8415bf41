"""Checks each cell of the manual's table of algorithms and spaces."""

import re

import pytest
from gymnasium import spaces

import hookrl
from support import BUILT_IN, ROOT, assert_same_weights, make, refused
from support.varying import LIMITS, NESTED, PAIR, VARYING, Anything

CHOICE = spaces.Discrete(3, start=1)
ACTIONS = {
    "`Box`": PAIR,
    "`Discrete`": CHOICE,
    "`MultiDiscrete`": spaces.MultiDiscrete([2, 3]),
    "`MultiBinary`": spaces.MultiBinary(2),
    "a nest of choices": spaces.Tuple([CHOICE, spaces.MultiBinary(2)]),
    "a nest with a `Box`": spaces.Dict(choice=CHOICE, amount=PAIR),
}
OBSERVATIONS = spaces.Dict({**VARYING, "fixed": spaces.Tuple(ACTIONS.values())})
REASONS = {
    "no¹": "needs Discrete actions|Q-learning compares all actions",
    "no²": "needs Box actions|A deterministic actor follows a gradient",
    "no³": "needs Box actions",
}


def cells():
    page = (ROOT / "docs/guides/spaces.md").read_text("utf-8")
    table = re.search(r"(?m)^\| algorithm .*\n(\|.*\n)+", page)[0]
    headings, _, *rows = ([x.strip() for x in line.split("|")[1:-1]] for line in table.splitlines())
    return {
        (name, heading): cell
        for names, *row in rows
        for name in re.findall(r"`(\w+)`", names)
        for heading, cell in zip(headings[1:], row, strict=True)
    }


CELLS = cells()


def test_the_table_is_whole():
    headings = ["any observation", *ACTIONS]
    assert set(CELLS) == {(x, y) for x in BUILT_IN["hookrl.algorithms"] for y in headings}


@pytest.mark.parametrize(("name", "heading"), [x for x in CELLS if CELLS[x] != "yes"])
def test_a_refusal_gives_the_reason_of_the_method(name, heading):
    with refused(REASONS[CELLS[name, heading]]):
        make(actions=ACTIONS[heading], algorithm=name)


def train_save_and_export(folder, name, observations, actions, formats=("saved_model",), **more):
    env, keys = Anything(observations, actions, least=1), hookrl.get_policy(name).algorithm.Config()
    wanted = {"rollout_fragment_length": 8, "num_envs": 1, "num_epochs": 1, "train_batch_size": 8}
    wanted |= {"num_steps_sampled_before_learning_starts": 4, "critic_hiddens": [8]}
    config = {key: value for key, value in wanted.items() if key in keys}
    config |= {} if observations is PAIR else LIMITS
    policy = make(config | more.pop("config", {}), env=env, algorithm=name, **more)
    before = policy.get_weights(flat=True)
    data = hookrl.collect(policy, env, 6, explore=True) if policy.algorithm.needs_dataset else env
    result = hookrl.train(policy, data, 48)
    assert result.execution == "fused"
    assert not any(each.get("skipped_updates") for each in result.metrics)
    assert policy.num_grad_updates and (policy.get_weights(flat=True) != before).any()
    policy.save(folder / "saved")
    assert_same_weights(policy, hookrl.load(folder / "saved"))
    for each in formats:  # An export compares itself with the policy.
        policy.export(folder / each, each)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "heading"), [x for x in CELLS if CELLS[x] == "yes"])
def test_it_trains_saves_and_exports(tmp_path, name, heading):
    if heading in ACTIONS:
        train_save_and_export(tmp_path, name, PAIR, ACTIONS[heading])
    else:
        actions = PAIR if CELLS[name, "`Box`"] == "yes" else CHOICE
        train_save_and_export(tmp_path, name, OBSERVATIONS, actions)


FORMATS = ("saved_model", "onnx", "litert")


@pytest.mark.slow
@pytest.mark.parametrize("space", [*VARYING.values(), NESTED], ids=[*VARYING, "nested"])
def test_each_observation_works_alone_in_every_export(tmp_path, space):
    train_save_and_export(tmp_path, "simple_q", space, CHOICE, FORMATS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [{"config": {"model.points_at": "obs"}}, {"hooks": ["gru"]}, {"hooks": ["transformer"]}],
    ids=str,
)
def test_pointers_and_memories_work_in_every_export(tmp_path, keys):
    train_save_and_export(tmp_path, "ppo", VARYING["Graph"], spaces.Discrete(5), FORMATS, **keys)
