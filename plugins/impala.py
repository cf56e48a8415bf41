"""IMPALA (Espeholt et al. 2018): `a2c` whose runners don't wait, corrected by V-trace."""

from typing import Any

from hookrl import Policy, SampleBatch, hookimpl, option
from hookrl.ops import vtrace
from hookrl.plugins.a2c import A2C, A2CConfig


class IMPALAConfig(A2CConfig):
    """The config of `impala`."""

    lr = 2e-3
    async_env_runners = True
    vtrace_clip_rho_threshold: float = option(1.0, "Limits the values' importance weight.", above=0)
    vtrace_clip_pg_rho_threshold: float = option(1.0, "Limits that of the advantages.", above=0)


class IMPALA(A2C):
    """An actor-critic that learns from steps which older weights chose (Espeholt et al. 2018)."""

    Config = IMPALAConfig

    @hookimpl
    def advantages(
        self, policy: Policy, sample_batch: SampleBatch, values: Any, next_values: Any
    ) -> Any:
        config = policy.config
        logp = sample_batch.map_rows(lambda rows: policy.distribution(rows).logp(rows["actions"]))
        return vtrace(
            sample_batch["rewards"],
            sample_batch["discounts"],
            values,
            next_values,
            log_rhos=logp - sample_batch["action_logp"],
            dones=sample_batch["terminateds"] | sample_batch["truncateds"],
            clip_rho=config.vtrace_clip_rho_threshold,
            clip_pg_rho=config.vtrace_clip_pg_rho_threshold,
            lambda_=config.lambda_,
        )
