"""One runner: a copy of the policy that acts in its own environments, and never learns."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from hookrl.core.base.errors import ConfigError, HookRLError, HookRLWarning
from hookrl.core.envs.opening import FirstCopy
from hookrl.core.loop.fragments import FragmentLayout
from hookrl.core.loop.wiring import env_feed_for, open_local_envs, program_for
from hookrl.core.ops.devices import placed_on
from hookrl.core.ops.values import assign_values
from hookrl.core.policy.policy import Policy, internals_of
from hookrl.core.runners.messages import Fragment, Order
from hookrl.core.runners.recorder import Recorder
from hookrl.core.xla.variables import is_seed_state

NO_RUNNERS_FOR_AGENTS = (
    "Runners step gymnasium environments only. With PettingZoo, leave num_env_runners at 0, and "
    "raise num_envs."
)


class Runner:
    """Acts with the same pieces, and in the same execution modes, as a run in one process."""

    def __init__(self, policy: Policy, env: Any, index: int) -> None:
        self._policy = policy  # Hooks ask for it, and nothing else here keeps it alive.
        agent = internals_of(policy).agent
        agent.streams.identity += (index + 1,)
        for variable in filter(is_seed_state, agent.state.variables().values()):
            variable.assign_add([index + 1, 0])
        self._warnings: list[str] = []
        with self._keeping_warnings():
            envs = open_local_envs(agent, env)
        if isinstance(envs, FirstCopy):
            raise ConfigError(NO_RUNNERS_FOR_AGENTS, "num_env_runners")
        self.num_envs = envs.count
        self._counters, self._weights = agent.counters, agent.acting_variables()
        layout = FragmentLayout(agent.schema.stored_specs())
        length = agent.config.rollout_fragment_length
        timestep = agent.counters.timestep
        with placed_on(agent.device):
            self._recorder = Recorder(layout, length, envs.count, timestep, agent.faults)
            self._feed = env_feed_for(agent, self._recorder, envs.count, envs.tensor)
            if envs.host:
                self._feed.attach(envs.host)
            self._program = program_for([agent], self._recorder, self._feed)

    def ask_envs(self, requests: list[Any]) -> list[Any]:
        if self._feed.envs is None:
            raise HookRLError("A TensorEnv has no copies to call or to change.")
        return list(self._feed.envs.ask(requests))

    def collect(self, order: Order) -> Fragment:
        counters, recorder = self._counters, self._recorder
        assign_values(self._weights, order.weights)
        counters.num_grad_updates.assign(order.num_grad_updates)
        # Never backwards, as the timestep seeds the actions.
        counters.timestep.assign(max(order.timestep, int(counters.timestep)))
        with self._keeping_warnings():
            self._feed.prepare(lambda: False)
            recorder.time.assign(order.first)
            self._program.run(0, 0)
            self._feed.raise_fault()
        messages, self._warnings = self._warnings, []
        restarted, recorder.restarted = recorder.restarted, False
        matrices = [matrix.numpy() for matrix in recorder.matrices]
        infos = [(lane, _plain_part(x)) for lane, x in self._feed.final_infos(0).take_all()]
        return Fragment(matrices, restarted, messages, self._feed.doubts(), infos)

    @contextlib.contextmanager
    def _keeping_warnings(self) -> Iterator[None]:
        """hookrl's own go to the learner, where the user sees them."""
        show = warnings.showwarning

        def keep(message: Any, category: type[Warning], *place: Any) -> None:
            if issubclass(category, HookRLWarning):
                self._warnings.append(str(message))
            else:
                show(message, category, *place)

        warnings.showwarning = keep  # type: ignore[assignment]
        try:
            yield
        finally:
            warnings.showwarning = show

    def close(self) -> None:
        self._feed.close()


def _plain_part(info: dict[Any, Any]) -> dict[Any, Any]:
    """Its numbers, text and arrays, as the learner may be unable to unpickle another object."""

    def is_plain(leaf: Any) -> bool:
        if isinstance(leaf, np.ndarray | np.generic):
            return not leaf.dtype.hasobject
        return leaf is None or type(leaf) in (bool, int, float, str, bytes)

    def is_sent(value: Any) -> bool:
        if type(value) is dict:
            return all(map(is_plain, value)) and all(map(is_sent, value.values()))
        return all(map(is_sent, value)) if type(value) in (list, tuple) else is_plain(value)

    return {key: value for key, value in info.items() if is_plain(key) and is_sent(value)}
