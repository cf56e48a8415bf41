"""Dyna (Sutton 1990), with one-step rollouts from replayed states as in MBPO (Janner et al. 2019).

pip install examples/dyna
hookrl train sac Pendulum-v1 --hook dyna --steps 2250
"""

from typing import ClassVar

import tensorflow as tf
from gymnasium import spaces

import hookrl
from hookrl import hookimpl, option
from hookrl.ops import fold_seed, random_uniform


class DynaConfig(hookrl.Config):
    share: float = option(0.9, "The share of a batch that is imagined.", minimum=0, maximum=1)
    updates: int = option(10, "Multiplies updates_per_iteration.", minimum=1)
    hiddens: tuple[int, ...] = option((128, 128), "Widths of the model's layers.", minimum=1)
    lr: float = option(1e-3, "The model's learning rate.", above=0)


class Dyna(hookrl.Extension):
    """Learns what an action leads to, and shows the critics actions that were never taken."""

    name = "dyna"
    Config = DynaConfig
    algorithm_defaults: ClassVar = {"n_step": 1}
    hook_api_version = 2

    @hookimpl
    def validate_spaces(self, policy, observation_space, action_space, config):
        both = observation_space, action_space
        if not all(isinstance(space, spaces.Box) and len(space.shape) == 1 for space in both):
            raise hookrl.HookRLError("dyna needs vectors as observations and as actions.")
        if not hasattr(policy.hook, "critic_values") or config.n_step > 1:
            raise hookrl.HookRLError("dyna needs an algorithm with critics, and n_step 1.")
        if config.model.use_lstm or config.model.framestack > 1:
            raise hookrl.HookRLError("dyna imagines single steps, so it can have no memory.")

    @hookimpl
    def setup(self, policy):
        outputs = policy.observation_space.shape[0] + 2
        layers = {"fcnet_hiddens": self.config.hiddens, "fcnet_activation": "swish"}
        self.world = policy.build_model({"outcome": outputs}, layers, with_actions=True)
        policy.track("world", self.world)
        # Its own source gives it real steps, which prepare_batch has not changed.
        policy.add_objective("world", self.world, lr=self.config.lr, source=hookrl.Replay)

    def predict(self, policy, batch):
        """The next observation, the reward, and the logit of a termination."""
        outcome = policy.forward(batch, self.world)["outcome"]
        return batch["obs"] + outcome[:, :-2], outcome[:, -2], outcome[:, -1]

    @hookimpl
    def loss(self, policy, train_batch, objective):
        if objective != "world":
            return None
        new_obs, rewards, logits = self.predict(policy, train_batch)
        errors = tf.reduce_sum(tf.square(new_obs - train_batch["new_obs"]), -1)
        errors += tf.square(rewards - train_batch["rewards"])
        ended = tf.cast(train_batch["terminateds"], tf.float32)
        return train_batch.mean(errors + tf.nn.sigmoid_cross_entropy_with_logits(ended, logits))

    @hookimpl
    def prepare_batch(self, policy, train_batch, seed):
        actions = policy.distribution(train_batch).sample(fold_seed(seed, 0))
        new_obs, rewards, logits = self.predict(policy, train_batch.replace(actions=actions))
        # The model's error on the real action is taken off (Fröhlich et al. 2022).
        expected_obs, expected_rewards, _ = self.predict(policy, train_batch)
        new_obs += train_batch["new_obs"] - expected_obs
        rewards += train_batch["rewards"] - expected_rewards
        rows = random_uniform(tf.shape(rewards), fold_seed(seed, 1)) < self.config.share
        for name, imagined in {"actions": actions, "new_obs": new_obs}.items():
            train_batch[name] = tf.where(rows[:, None], imagined, train_batch[name])
        for name, imagined in {"rewards": rewards, "terminateds": logits > 0}.items():
            train_batch[name] = tf.where(rows, imagined, train_batch[name])

    @hookimpl(wrapper=True)
    def make_source(self):
        source = yield
        source.updates *= self.config.updates
        return source
