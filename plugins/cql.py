"""The penalty of conservative Q-learning (Kumar et al. 2020)."""

import functools
from typing import Any

import tensorflow as tf
import tree

from hookrl import (
    Config,
    Extension,
    HookRLError,
    Outputs,
    Policy,
    SampleBatch,
    Seed,
    hookimpl,
    option,
)
from hookrl.ops import fold_seed, random_uniform
from hookrl.plugins.mixed_actions import change_amounts


class CQLConfig(Config):
    """The config of `cql`."""

    coef: float = option(1.0, "The weight of the penalty, in reward scales.", minimum=0)
    samples: int = option(
        4,
        "If the critics take actions: uniform actions, and as many of the policy's.",
        minimum=1,
        maximum=10_000,
    )


def _uniform(amounts: tf.Tensor, seed: Seed) -> tf.Tensor:
    return 2 * random_uniform(tf.shape(amounts), seed) - 1


class CQL(Extension):
    """Penalises logsumexp Q(s, ·) − Q(s, a): the value of actions that the data doesn't have."""

    name = "cql"
    Config = CQLConfig

    @hookimpl
    def setup(self, policy: Policy) -> None:
        if not hasattr(policy.hook, "td_target"):
            raise HookRLError("cql needs an algorithm that learns Q-values, such as dqn or sac.")

    @hookimpl
    def extra_loss(
        self, policy: Policy, train_batch: SampleBatch, outputs: Outputs, seed: Seed
    ) -> Any:
        unit, taken = policy.reward_scale, train_batch["actions"]
        q, dist = outputs["q_values"] / unit, policy.distribution(train_batch)
        like = functools.partial(
            policy.dist_class, **{} if dist.mask is None else {"mask": dist.mask}
        )
        if q.shape.rank == 3 or not hasattr(policy.hook, "critic_values"):
            critics = tf.unstack(q, axis=1) if q.shape.rank == 3 else [q]
            branches = sum(x.shape[1:].num_elements() for x in tree.flatten(taken))
            gaps = tf.stack([-like(each / branches).logp(taken) for each in critics], 1)
        else:
            values = [q]
            for i in range(self.config.samples):
                choices = like(tf.zeros_like(dist.inputs)).sample(fold_seed(seed, -1 - i))
                uniform = change_amounts(choices, _uniform, fold_seed(seed, 2 * i))
                own = tree.map_structure(tf.stop_gradient, dist.sample(fold_seed(seed, 2 * i + 1)))
                for batch in (train_batch.replace(actions=a) for a in (uniform, own)):
                    critic = policy.tracked["critic"]
                    other = policy.hook.critic_values(train_batch=batch, critic=critic)
                    values.append(other / unit)
            gaps = tf.reduce_logsumexp(tf.stack(values), 0) - q
        outputs["cql_gap"] = train_batch.mean(tf.reduce_sum(gaps, 1)) * unit
        return self.config.coef * unit * outputs["cql_gap"]

    @hookimpl
    def stats_fn(self, outputs: Outputs) -> dict[str, Any]:
        return {"cql_gap": outputs["cql_gap"]}
