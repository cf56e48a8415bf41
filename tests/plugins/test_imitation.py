import functools

import numpy as np
import pytest
from gymnasium import spaces

import hookrl
import support
from support import AT_ONCE, EAGER, RAW, Seen, close, refused, slow
from support.envs import Bandit, Counter

make = functools.partial(support.make, obs=Counter.observation_space)

GAIL, DAgger = map(hookrl.get_extension, ("gail", "dagger"))
HEAT, THREE = spaces.Box(0, 100, (1,)), spaces.Discrete(3, start=-1)


def test_gails_reward_and_loss_by_hand():
    expert, seen = {"obs": np.zeros((3, 2)), "actions": [0, 0, 0]}, Seen("rewards", "terminateds")
    policy = make(AT_ONCE | EAGER | RAW | {"gamma": 0.75}, [GAIL(expert, entropy_coeff=0.5), seen])
    judge = policy.tracked["gail"]
    judge.set_weights([0 * x for x in judge.get_weights()[:-1]] + [np.log([3.0])])  # D is 3/4.
    stats = hookrl.train(policy, lambda: Counter((1,)), 1).metrics[-1]
    # −log(1 − D), for 1 / (1 − γ) steps.
    assert seen.batches[-1]["terminateds"].all()
    close(seen.batches[-1]["rewards"], 4 * np.log(4))
    entropy = -0.75 * np.log(0.75) - 0.25 * np.log(0.25)
    close(stats["gail_loss"], -np.log(0.75) - np.log(0.25) - 2 * 0.5 * entropy)


@pytest.mark.parametrize(("algorithm", "steps"), [slow("ppo", 20_000), slow("dqn", 5000)])
def test_gail_copies_an_expert_against_the_environments_reward(algorithm, steps, tmp_path):
    def env():
        return Bandit(THREE, lambda action: -action)

    hookrl.collect(lambda obs: 1 if obs[0] > 0.5 else 0, env, 200, out=tmp_path / "expert.npz")
    keys = {"seed": 0, "gamma": 0.5, "extensions.gail.dataset": str(tmp_path / "expert.npz")}
    keys |= {"rollout_fragment_length": 32} if algorithm == "ppo" else {}
    policy = hookrl.get_policy(algorithm)(env().observation_space, THREE, keys, hooks=["gail"])
    hookrl.train(policy, env, steps, out=tmp_path / "run", eval_every=0)
    (tmp_path / "expert.npz").unlink()
    actions = hookrl.load(tmp_path / "run").compute_actions([[0.1], [0.9]], explore=False)[0]
    assert actions.tolist() == [0, 1]


def test_dagger_asks_once_for_each_step_and_bc_gets_the_answers_in_its_units():
    asked, seen = [], Seen("obs", "actions")

    def expert(obs):
        asked.append(obs)
        return 100 * obs[0]

    env = Bandit(HEAT, lambda action: 0)
    hookrl.train(make(AT_ONCE | EAGER, [DAgger(expert), seen], algorithm="bc", env=env), env, 5)
    assert len(asked) == len(env.actions) == 5
    close(seen.batches[-1]["actions"], 2 * seen.batches[-1]["obs"] - 1)


@pytest.mark.parametrize(
    ("algorithm", "space", "best"),
    [("bc", THREE, -1), ("dqn", THREE, -1), ("ppo", HEAT, 20), ("sac", HEAT, 20)],
)
@pytest.mark.slow
def test_dagger_leads_to_the_experts_action(algorithm, space, best):
    env = Bandit(space, lambda action: 0)
    keys = {"rollout_fragment_length": 32, "lr": 3e-3} if algorithm == "ppo" else {"lr": 3e-3}
    policy = make(keys, [DAgger(lambda obs: best)], algorithm=algorithm, env=env)
    hookrl.train(policy, env, 3000)
    close(policy.compute_single_action([0.5], explore=False)[0], best, 3 if space is HEAT else 0)


def test_each_says_what_it_lacks():
    with refused("Set extensions.gail.dataset"):
        hookrl.train(make(AT_ONCE | EAGER, ["gail"]), Counter, 1)
    with refused("dagger needs its expert"):
        hookrl.train(make(AT_ONCE | EAGER, ["dagger"]), Counter, 1)
    with refused("The expert chose 2, which is not in Discrete"):
        hookrl.train(make(AT_ONCE | EAGER, [DAgger(lambda obs: 2)]), Counter, 1)
