"""Each algorithm finds the known optimum of a tiny task."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import hookrl
from support import AT_ONCE, EAGER, RAW, close, make, slow
from support.envs import Bandit, Recall


class Detour(gym.Env):
    """Action 0 earns 0.5 at once. Action 1 leads on, where action 0 earns 1 and action 1 not."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        if self.place == 0 and action == 1:
            self.place = 1
            return 1, 0.0, False, False, {}
        return 0, (0.5, 1.0)[self.place] * (action == 0), True, False, {}


class Ball(gym.Env):
    """A ball moves one pixel to the left or right. Name the direction; one frame cannot tell."""

    observation_space, action_space = spaces.Box(0, 255, (6, 6), np.uint8), spaces.Discrete(2)

    def draw(self):
        image = np.zeros((6, 6), np.uint8)
        image[2:4, self.x % 6] = 255
        return image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.right, self.moved = *self.np_random.integers([6, 2]), False
        return self.draw(), {}

    def step(self, action):
        over, self.moved = self.moved, True
        self.x += 2 * self.right - 1
        return self.draw(), float(over and action == self.right), over, False, {}


QUICK = {"lr": 0.01, "model.fcnet_hiddens": [32]}
REPLAY = {**QUICK, **AT_ONCE, "train_batch_size": 32}
Q = {**REPLAY, "gamma": 0.9, "target_network_update_freq": 50}
Q.update({"lr_schedule": [[0, 0.01], [2000, 0]], "exploration_config.epsilon_timesteps": 1000})
del Q["lr"]
ROLLOUTS = {**QUICK, "rollout_fragment_length": 8}
SWITCHES = {
    "double": {"double_q": True},
    "dueling": {"dueling": True},
    "n_step": {"n_step": 3},
    "prioritised": {"replay_buffer_config.prioritized_replay": True},
    "c51": {"num_atoms": 11, "v_min": 0, "v_max": 5},
    "noisy": {"noisy": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("switch", [*(slow(name) for name in SWITCHES), "all"])
def test_each_switch_of_dqn(switch):
    config = {**Q, "double_q": False, "dueling": False}
    for name in SWITCHES if switch == "all" else [switch]:
        config.update(SWITCHES[name])
    policy = make(config, algorithm="dqn", env=Detour())
    hookrl.train(policy, Detour, 2000)
    actions, _, extra = policy.compute_actions([0, 1], explore=False)
    assert actions.tolist() == [1, 0]
    # An n-step return includes what exploration did next, so it is below the optimal 0.9.
    close(extra["q_values"], [[0.5, 0.9], [1, 0]], atol=0.2 if "n_step" in config else 0.05)


@pytest.mark.parametrize(("prize", "once_in"), [(1, 4), slow(5000, 50)])
def test_a_rare_prize_is_valued_at_its_mean(prize, once_in):
    mean, rows = prize / once_in, 2 * once_in
    # The first action pays two thirds of that for sure.
    logs = {"obs": [0] * rows, "new_obs": [0] * rows, "actions": np.arange(rows) % 2}
    logs["rewards"] = np.r_[np.resize([2 / 3 * mean, 0], rows - 1), prize]
    logs["terminateds"] = [True] * rows
    policy = make({"lr_schedule": Q["lr_schedule"], "train_batch_size": 512}, env=Detour())
    hookrl.train(policy, logs, 2000)
    close(policy.compute_actions([0])[2]["q_values"] / mean, [[2 / 3, 1]], atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "value"), [({}, 0.9), ({"n_step": 3}, 0.45)])
def test_on_logs_of_random_actions_dqn_finds_the_best_values_unless_n_step_is_set(keys, value):
    # Six episodes: twice each of the three that there are.
    logs = {"obs": [0, 0, 1, 0, 1] * 2, "actions": [0, 1, 0, 1, 1] * 2}
    logs |= {"new_obs": [0, 1, 0, 1, 0] * 2, "rewards": [0.5, 0, 1, 0, 0] * 2}
    logs["terminateds"] = [True, False, True, False, True] * 2
    config = {**keys, **Q, "seed": 0, "train_batch_size": 256}
    del config["num_steps_sampled_before_learning_starts"], config["rollout_fragment_length"]
    policy = hookrl.get_policy("dqn")(Detour.observation_space, Detour.action_space, config)
    hookrl.train(policy, logs, 2000)
    close(policy.compute_actions([0], explore=False)[2]["q_values"], [[0.5, value]], atol=0.05)


@pytest.mark.parametrize(
    ("algorithm", "config", "steps"),
    [
        ("pqn", {**ROLLOUTS, "exploration_config.epsilon_timesteps": 2000}, 4000),
        slow("a2c", {**ROLLOUTS, "entropy_coeff": 0.1}, 10_000),
        slow("ppo", {**ROLLOUTS, "entropy_coeff": 0.1, "lr": 1e-3}, 4000),
        slow("sac", {**REPLAY, "tau": 0.05}, 1500),
    ],
)
def test_takes_the_detour(algorithm, config, steps):
    policy = make(config, algorithm=algorithm, env=Detour())
    hookrl.train(policy, Detour, steps)
    assert hookrl.evaluate(policy, Detour, 1).mean_return == 1


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "sac", "td3", "ddpg"])
def test_finds_the_best_point_of_a_box(algorithm):
    def env():
        return Bandit(spaces.Box(2, 10, (1,)), lambda action: -abs(action[0] - 8) / 4)

    config = dict(ROLLOUTS if algorithm == "ppo" else REPLAY)
    del config["lr"]
    policy = make(
        {**config, "lr_schedule": [[0, 0.005], [4000, 0]]}, algorithm=algorithm, env=env()
    )
    hookrl.train(policy, env, 4000)
    close(policy.compute_single_action([0.5], explore=False)[0], [8], atol=0.3)


@pytest.mark.slow
def test_ppo_with_nested_actions():
    space = spaces.Dict(pick=spaces.Discrete(3), aim=spaces.Tuple([spaces.Box(-1, 1, ())]))

    def env():
        return Bandit(space, lambda action: (action["pick"] == 2) - abs(action["aim"][0] + 0.5))

    policy = make({**ROLLOUTS, "lr": 2e-3}, algorithm="ppo", env=env())
    hookrl.train(policy, env, 4000)
    action = policy.compute_single_action([0.5], explore=False)[0]
    close([action["pick"], action["aim"][0]], [2, -0.5], atol=0.15)


@pytest.mark.slow
def test_recurrent_ppo_remembers():
    config = {**ROLLOUTS, "lr": 3e-3, "model.use_lstm": True, "model.lstm_cell_size": 16}
    policy = make(config, algorithm="ppo", env=Recall())
    hookrl.train(policy, Recall, 4000)
    assert hookrl.evaluate(policy, Recall, 50).mean_return == 1


def test_the_kl_stop_ends_a_rollouts_updates():
    config = {**ROLLOUTS, **EAGER, "lr": 0.1, "target_kl": 1e-4}
    policy = make(config, algorithm="ppo", env=Detour())
    hookrl.train(policy, Detour, 64)
    # The first update has no divergence yet, and the second is the first to see one.
    assert policy.num_grad_updates == 2


def test_td3_delays_its_actor_and_its_targets():
    env = Bandit(spaces.Box(-1, 1, (1,)), np.sum)
    policy = make({**REPLAY, **EAGER, **RAW, "policy_delay": 3}, algorithm="td3", env=env)
    before = policy.get_weights()
    for steps, expected in [
        (2, ["tracked/critic"]),
        (1, ["model", "target_model", "tracked/critic", "tracked/target_critic"]),
    ]:
        hookrl.train(policy, env, steps)
        changed = [name for name, w in policy.get_weights().items() if (w != before[name]).any()]
        assert sorted({name.rsplit("/", 2)[0] for name in changed}) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("frames", "low", "high"), [(2, 0.99, 1), (1, 0.35, 0.65)])
def test_a_cnn_needs_stacked_frames_to_see_motion(frames, low, high):
    config = {**Q, "model.framestack": frames, "num_envs": 4, "lr_schedule": 0.003}
    policy = make(config, algorithm="dqn", env=Ball())
    assert hookrl.train(policy, Ball, 2400).execution == "fused"
    assert low <= hookrl.evaluate(policy, Ball, 200).mean_return <= high


@pytest.mark.slow
def test_crossq_swings_up_soon_although_its_values_are_scaled():
    env = gym.make("Pendulum-v1")
    config = {"seed": 0, "train_batch_size": 128, "critic_hiddens": [128, 128]}
    config["model.fcnet_hiddens"] = [128, 128]
    policy = hookrl.get_policy("crossq")(env.observation_space, env.action_space, config)
    hookrl.train(policy, "Pendulum-v1", 6000)
    assert hookrl.evaluate(policy, "Pendulum-v1", 16).mean_return > -400
