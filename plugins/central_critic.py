"""Critics that see everything: MAPPO (Yu et al. 2022) and MADDPG (Lowe et al. 2017)."""

from typing import Any, ClassVar

import tensorflow as tf
from gymnasium import spaces

from hookrl import Extension, HookRLError, Policy, SampleBatch, Seed, hookimpl
from hookrl.plugins.agent_id import WithAgentColumns, agents_of


def as_vectors(actions: tf.Tensor, space: Any, present: tf.Tensor) -> tf.Tensor:
    """One row for each action, with zeros where the agent has none."""
    if isinstance(space, spaces.Discrete):
        actions = tf.one_hot(actions, int(space.n))
    return tf.where(present[:, None], tf.reshape(actions, [-1, spaces.flatdim(space)]), 0.0)


class CentralCritic(Extension):
    """A value function also gets the state, and a Q-function the other agents' actions too."""

    name = "central_critic"
    algorithm_defaults: ClassVar = {"n_step": 1}  # The teammates' later actions are outdated.
    hook_api_version = 2

    @hookimpl
    def validate_spaces(self, policy: Policy, config: Any) -> None:
        agents, self.roles = agents_of(policy, self.name), set[str]()
        if not hasattr(policy.hook, "critic_values"):
            return
        joint = all(
            isinstance(x, spaces.Box | spaces.Discrete) for x in agents.action_spaces.values()
        )
        if agents.turn_based or not joint:
            raise HookRLError(
                "With Q-functions, central_critic needs agents that act at the same time, with Box "
                "or Discrete actions. With ppo or a2c it needs neither."
            )
        if config.model.use_lstm and (
            config.n_step > 1 or config.replay_buffer_config.replay_burn_in
        ):
            raise HookRLError("With memory, central_critic needs n_step 1 and no burn-in.")

    @hookimpl(wrapper=True)
    def make_encoder(self, policy: Policy, role: str) -> Any:
        encoder, agents = (yield), agents_of(policy, self.name)
        if role == "policy":
            return encoder
        self.roles.add(role)
        sizes = {"global_state": agents.state_space.shape[0]}
        if role == "critic":
            sizes["other_actions"] = sum(map(spaces.flatdim, agents.action_spaces.values()))
        return WithAgentColumns(encoder, len(agents), sizes, policy.standardizer("global_state"))

    @hookimpl
    def setup(self, policy: Policy) -> None:
        if not self.roles:
            raise HookRLError(
                "central_critic needs an algorithm with a value function or critics, such as ppo "
                "or sac, and these must be built-in models with an encoder of their own: not "
                "with vf_share_layers or model.share_encoder. For Q-learners there is qmix."
            )
        # The actions never depend on it, so acting goes on without it outside training.
        shape = agents_of(policy, self.name).state_space.shape
        policy.add_info_column("global_state", shape, default=0.0)
        if "agent_id" not in policy.config.extensions:
            policy.add_info_column("agent_index", (), "int32", default=0)

    @hookimpl
    def prepare_batch(self, policy: Policy, train_batch: SampleBatch, seed: Seed) -> None:
        if "critic" not in self.roles:
            return
        found = policy.map_teammates(self.now_and_next, train_batch, seed)
        # An agent that has the policy to itself is not among the others.
        own = tf.zeros([tf.shape(train_batch["valid"])[0], spaces.flatdim(policy.action_space)])
        pairs = [found.get(agent, (own, own)) for agent in agents_of(policy, self.name)]
        taken, following = zip(*pairs, strict=True)
        train_batch["other_actions"] = tf.concat(taken, 1)
        train_batch["new_other_actions"] = tf.concat(following, 1)

    def now_and_next(self, teammate: Policy, rows: SampleBatch, seed: Seed) -> Any:
        space, chosen = teammate.action_space, self.next_action(teammate, rows, seed)
        goes_on = (rows["valid"] & ~rows["terminateds"]) | (rows["n_steps"] == 0)  # Or it joins.
        return as_vectors(rows["actions"], space, rows["valid"]), as_vectors(chosen, space, goes_on)

    def next_action(self, teammate: Policy, rows: SampleBatch, seed: Seed) -> tf.Tensor:
        """From its target network if it has one, and without exploration that is added on."""
        dist = teammate.distribution(rows, teammate.target_model, next=True)
        is_stochastic = teammate.config.exploration_config.type == "StochasticSampling"
        return dist.sample(seed) if is_stochastic else dist.deterministic_sample()
