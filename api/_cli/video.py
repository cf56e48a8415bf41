"""Records the episodes that an environment plays."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym

from hookrl.core.base.errors import HookRLError, import_extra
from hookrl.core.envs.ids import EnvId, has_agents, is_turn_based
from hookrl.core.storage.archive import writing


class _Recorder(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], writer: Any) -> None:
        super().__init__(env)
        self._writer = writer

    def step(self, action: Any) -> Any:
        # Not in reset, or the reset after the last episode would be filmed.
        self._writer.append_data(self.env.render())
        result = self.env.step(action)
        if result[2] or result[3]:
            self._writer.append_data(self.env.render())
        return result


def _agents_recorder(env: Any, writer: Any) -> Any:
    from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

    base: Any = BaseWrapper if is_turn_based(env) else BaseParallelWrapper

    class Recorder(base):
        def step(self, action: Any) -> Any:
            if action is None:  # An agent that has ended takes its leave.
                return self.env.step(action)
            writer.append_data(self.env.render())
            result = self.env.step(action)
            if _is_over(self.env):
                writer.append_data(self.env.render())
            return result

    return Recorder(env)


def _is_over(env: Any) -> bool:
    if is_turn_based(env):
        return all(env.terminations[agent] or env.truncations[agent] for agent in env.agents)
    return not env.agents


@contextlib.contextmanager
def recording(env_id: EnvId, observation_space: Any, path: Path) -> Iterator[gym.Env[Any, Any]]:
    """An environment whose frames go to a video file as they come."""
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise HookRLError(f"--video writes .mp4 or .gif, and was given {path}.")
    imageio = import_extra("imageio.v2", "video", "A video")
    import_extra("imageio_ffmpeg", "video", "A video")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    with contextlib.closing(env_id()) as plain:
        if "rgb_array" not in plain.metadata.get("render_modes", ()):
            raise HookRLError(f"{env_id.id} cannot be filmed: it has no render mode rgb_array.")
    keywords = {**env_id.keywords, "render_mode": "rgb_array"}
    with contextlib.closing(
        dataclasses.replace(env_id, keywords=keywords)(observation_space)
    ) as env:
        rate = env.metadata.get("render_fps", 30)
        gif = path.suffix.lower() == ".gif"
        settings = (
            {"duration": 1000 / rate, "loop": 0} if gif else {"fps": rate, "macro_block_size": 2}
        )
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with imageio.get_writer(path.resolve(), mode="I", **settings) as writer:
                try:
                    yield (_agents_recorder if has_agents(env) else _Recorder)(env, writer)
                except gym.error.DependencyNotInstalled as error:
                    raise HookRLError(f"{error}. Run: pip install 'hookrl[video]'") from error
