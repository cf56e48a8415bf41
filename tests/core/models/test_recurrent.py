import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf

import hookrl
from hookrl import hookimpl
from support import AT_ONCE, EAGER, RAW, Spy, close, make, plugin, slow, without_updates
from support.envs import Counter, Recall
from support.inside import session_of


class Leaky(keras.Model):
    """state ← decay · state + the step's number + 1, from 1; both outputs are the new state."""

    def __init__(self):
        super().__init__()
        self.decay = self.add_weight((), initializer=keras.initializers.Constant(0.5))

    def get_initial_state(self):
        return [np.ones(1)]

    def call(self, obs, state):
        new = self.decay * state[0] + obs[:, 1:] + 1
        return tf.concat([new, new], 1), [new]


def leaky(last, decay=0.5, first=0, state=1.0):
    for t in range(int(first), int(last) + 1):
        state = decay * state + t + 1
    return state


class Watch:
    @hookimpl
    def make_model(self):
        return Leaky()

    @hookimpl
    def setup(self, policy):
        policy.offer_column("now")
        policy.offer_column("then")

    @hookimpl
    def prepare_batch(self, policy, train_batch):
        train_batch["now"] = policy.distribution(train_batch).inputs[:, 0]
        train_batch["then"] = policy.distribution(train_batch, next=True).inputs[:, 0]


def watching(rows):
    return Spy(rows, obs=[2], new_obs=[2], now=[], then=[], valid=[])


@pytest.mark.parametrize("mode", ["fused", slow("stepwise"), "eager"])
def test_replayed_sequences_have_the_states_of_acting(mode):
    spy = watching(64)
    config = {**AT_ONCE, "lr": 0, "n_step": 3, "train_batch_size": 64, "model.max_seq_len": 4}
    config.update(execution=mode, num_steps_sampled_before_learning_starts=17)
    hookrl.train(make(config, [Watch(), spy], env=Counter()), Counter((7, 1, 3)), 18)
    real = spy["valid"] == 1
    assert 0 < real.sum() < 64
    close(spy["now"][real], [leaky(t) for t in spy["obs"][real, 1]])
    close(spy["then"][real], [leaky(t) for t in spy["new_obs"][real, 1]])


@without_updates
def test_burn_in_refreshes_the_stored_state_with_todays_weights():
    spy, env = watching(64), Counter((1000,))
    config = {**AT_ONCE, **EAGER, "lr": 0, "train_batch_size": 64, "model.max_seq_len": 2}
    config.update({"replay_buffer_config.replay_burn_in": 3, "rollout_fragment_length": 12})
    policy = make(config, [Watch(), spy], env=env)
    hookrl.train(policy, lambda: env, 11)
    policy.model.decay.assign(0.9)
    hookrl.train(policy, session_of(policy).env, 1)
    for start, value in zip(spy["obs"][::2, 1], spy["now"][::2], strict=True):
        first = max(start - 3, 0)
        close(value, leaky(start, 0.9, first, state=leaky(first - 1)), atol=1e-4)


@pytest.mark.parametrize("mode", ["fused", slow("stepwise"), "eager"])
def test_rollouts_are_cut_into_padded_sequences(mode):
    spy = watching(12)
    config = {"lr": 0, "rollout_fragment_length": 10, "model.max_seq_len": 4, "execution": mode}
    policy = make(config, [Watch(), spy], env=Counter(), algorithm="reinforce")
    result = hookrl.train(policy, Counter((7, 5)), 20)
    steps = [3, 4, 0, 1, 2, 3, 4, 5, 6, 0]
    close(spy["valid"], [1] * 10 + [0] * 2)
    close(spy["now"][:10], [leaky(t) for t in steps])
    close(result.metrics[-1]["loss"], np.log(2) * (np.mean(steps) + 1))


def test_a_users_batch_is_cut_at_episode_ends_and_padding_changes_nothing():
    t = np.array([0, 1, 2, 3, 4, 0, 1])
    obs = np.stack([t * 0, t], 1)
    batch = {"obs": obs, "new_obs": obs, "actions": t * 0, "rewards": t * 0}
    batch.update(terminateds=np.ones(7, bool), t=t)
    batch["state_in"] = [np.array([[leaky(step - 1)] for step in t])]
    values = np.array([leaky(step) for step in t])
    for max_seq_len in (2, 20):
        info = make({**EAGER, "model.max_seq_len": max_seq_len}, [Watch()]).learn_on_batch(batch)
        close(info["td_error"], values)
        close(info["learner_stats"]["loss"], np.mean(values**2 / 2))


@pytest.mark.slow
@pytest.mark.parametrize(("use_lstm", "low", "high"), [(True, 0.99, 1), (False, 0.35, 0.65)])
def test_only_a_recurrent_simple_q_remembers(use_lstm, low, high):
    model = {"fcnet_hiddens": [16], **({"use_lstm": True, "max_seq_len": 8} if use_lstm else {})}
    config = {"model": model, "lr": 5e-3, "target_network_update_freq": 100}
    policy = make({**config, "exploration_config.epsilon_timesteps": 2000}, env=Recall())
    hookrl.train(policy, Recall, 5000)
    assert low <= hookrl.evaluate(policy, Recall, 200).mean_return <= high


def test_a_recurrent_critic_remembers_observations_and_not_the_actions_that_it_values():
    def extra_learn_fetches_fn(policy, train_batch):
        def q(batch, actions):
            critic = policy.tracked["critic"]
            return policy.hook.critic_values(
                train_batch=batch.replace(actions=actions), critic=critic
            )

        taken = train_batch["actions"]
        return {"now": q(train_batch, taken), "next": q(train_batch.next(), tf.roll(taken, -1, 0))}

    config = {**EAGER, "model.use_lstm": True, "model.lstm_cell_size": 4, "model.max_seq_len": 4}
    hooks = [plugin(extra_learn_fetches_fn=extra_learn_fetches_fn)]
    policy = make(config | RAW, hooks, actions=gym.spaces.Box(-1, 1, (1,)), algorithm="td3")
    rng = np.random.default_rng(0)
    obs, actions = rng.normal(size=(5, 2)), rng.uniform(-1, 1, (4, 1))

    def values(obs, actions):
        steps = {"rewards": np.zeros(4), "terminateds": np.zeros(4, bool), "t": np.arange(4)}
        batch = {"obs": obs[:-1], "new_obs": obs[1:], "actions": actions, **steps}
        batch["state_in"] = [np.zeros((4, 4))] * 2
        return policy.compute_gradients(batch)[1]

    usual = values(obs, actions)
    close(usual["next"][:-1], usual["now"][1:])
    other_action = values(obs, actions * [[-1], [1], [1], [1]])["now"]
    assert (other_action != usual["now"]).any(1).tolist() == [True, False, False, False]
    other_obs = values(obs * [[1], [2], [1], [1], [1]], actions)["now"]
    assert (other_obs != usual["now"]).any(1).tolist() == [False, True, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "td3", "ddpg"])
def test_one_key_gives_an_actor_critic_memory(algorithm):
    def env():
        return gym.wrappers.TransformAction(
            Recall(), lambda x: int(x[0] > 0), gym.spaces.Box(-1, 1, (1,))
        )

    model = {"fcnet_hiddens": [32], "use_lstm": True, "lstm_cell_size": 16, "max_seq_len": 8}
    config = {"model": model, "lr": 3e-3, "train_batch_size": 64}
    policy = make(config, algorithm=algorithm, env=env())
    hookrl.train(policy, env, 4000)
    assert hookrl.evaluate(policy, env, 100).mean_return == 1
