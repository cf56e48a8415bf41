"""Generative adversarial imitation learning (Ho and Ermon 2016)."""

import os
from typing import Any

import tensorflow as tf

from hookrl import Config, Extension, HookRLError, Policy, Rollouts, SampleBatch, hookimpl, option


class GAILConfig(Config):
    """The config of `gail`."""

    dataset: str | None = option(None, "The path of the expert's steps, which need no rewards.")
    lr: float = option(3e-4, "The discriminator's learning rate.", above=0)
    entropy_coeff: float = option(0.1, "How much it is kept from being certain.", minimum=0)


class GAIL(Extension):
    """Replaces the reward by how well a step passes for the expert's. It takes any dataset."""

    name, Config = "gail", GAILConfig

    def __init__(self, dataset: Any = None, **config: Any) -> None:
        is_path = isinstance(dataset, str | os.PathLike)
        super().__init__(dataset=os.path.abspath(dataset) if is_path else None, **config)
        self.data = None if is_path else dataset

    def expert_steps(self) -> Any:
        if self.data is None and self.config.dataset is None:
            raise HookRLError("gail needs an expert's steps. Set extensions.gail.dataset.")
        return self.config.dataset if self.data is None else self.data

    @hookimpl
    def setup(self, policy: Policy) -> None:
        layers = {"fcnet_hiddens": [64, 64], "fcnet_activation": "tanh"}
        self.judge = policy.build_model(
            {"logit": 1}, layers, with_actions=True, recurrent=False, role="value"
        )
        policy.add_objective("gail", policy.track("gail", self.judge), lr=self.config.lr)
        self.expert = policy.add_dataset(self.expert_steps)
        self.on_policy = issubclass(policy.algorithm.source, Rollouts)

    def logit(self, policy: Policy, rows: SampleBatch) -> tf.Tensor:
        actions = rows["actions"]
        if tf.is_tensor(actions) and actions.dtype.is_floating and policy.config.normalize_actions:
            rows = rows.replace(actions=tf.clip_by_value(actions, -1.0, 1.0))  # As they were taken.
        return policy.forward(rows, self.judge)["logit"][:, 0]

    def reward(self, policy: Policy, batch: SampleBatch) -> None:
        """−log(1 − D). A last step counts as if it went on for ever, so that no end is a loss."""
        reward = tf.nn.softplus(batch.map_rows(lambda rows: self.logit(policy, rows)))
        steps = tf.where(batch["terminateds"], 1 / max(1 - policy.config.gamma, 1e-3), 1.0)
        batch["rewards"] = policy.reward_scale * reward * steps

    @hookimpl
    def postprocess_trajectory(self, policy: Policy, sample_batch: SampleBatch) -> None:
        if self.on_policy:  # Before the advantages are computed.
            self.reward(policy, sample_batch)

    @hookimpl
    def relabel(self, policy: Policy, train_batch: SampleBatch) -> None:
        if not self.on_policy:  # At each replay, by the discriminator of that time.
            self.reward(policy, train_batch)

    @hookimpl
    def loss(self, policy: Policy, train_batch: SampleBatch, objective: str, seed: Any) -> Any:
        if objective != "gail":
            return None
        loss = 0.0
        for batch, sign in ((train_batch, -1), (self.expert.sample(128, seed), 1)):
            right = sign * self.logit(policy, batch)
            entropy = tf.nn.softplus(right) - right * tf.sigmoid(right)
            loss += batch.mean(tf.nn.softplus(-right) - self.config.entropy_coeff * entropy)
        return loss
