import contextlib
import os
import re
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import hookrl
from hookrl._cli.main import main
from support import AT_ONCE, ROOT, make
from support.client import send
from support.varying import LIMITS, VARYING

PLANT = spaces.Dict(heat=spaces.Box(0, 99, (2,)), mode=spaces.Discrete(3))
OBS = {"heat": [20, 21.5], "mode": 2}


@contextlib.contextmanager
def served(folder, *flags, **variables):
    command = [sys.executable, "-m", "hookrl", "serve", str(folder), "--port=0", *flags]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | variables
    ) as server:
        try:
            yield server, re.search(r"http://127.0.0.1:\d+", server.stdout.readline())[0]
        finally:
            server.kill()


@pytest.mark.slow
def test_bad_requests_change_nothing_and_an_acknowledged_reward_outlasts_a_kill(tmp_path):
    make(AT_ONCE, obs=PLANT).save(tmp_path)
    with served(tmp_path, "--learn") as (_, url):
        status, decision = send(f"{url}/act", {"obs": OBS, "episode": "north"})
        assert (status, decision["id"]) == (200, 0) and decision["action"] in (0, 1)
        for path, body, expected, message in [
            ("act", {"obs": {**OBS, "mode": 3}}, 422, "outside Discrete"),
            ("act", {"obs": {"heat": [20]}}, 422, "has shape"),
            ("act", {"observation": OBS}, 422, "body.obs: Field required"),
            ("act", b'{"obs": ', 422, "JSON"),
            ("act", b" " * 30_000_000, 413, "at most 1,000,160 bytes"),
            ("report", {"id": 1, "reward": 1}, 404, "There is no decision 1"),
            ("report", b'{"id": 0, "reward": NaN}', 422, "finite"),
            ("end", {"obs": OBS, "episode": "south"}, 404, "No episode 'south'"),
        ]:
            status, answer = send(f"{url}/{path}", body)
            assert status == expected and message in answer["error"]
        for headers in ({"Origin": "http://elsewhere.example"}, {"Host": "elsewhere.example"}):
            assert send(f"{url}/act", {"obs": OBS}, headers)[0] == 403
        assert send(f"{url}/openapi.json")[1]["paths"].keys() == {
            "/act",
            "/report",
            "/end",
            "/status",
        }
        assert send(f"{url}/status")[1]["decisions"] == 1
        assert send(f"{url}/report", {"id": 0, "reward": 7}) == (200, {})
    with served(tmp_path, "--learn", HOOKRL_TOKEN="open-sesame") as (server, url):
        assert send(f"{url}/status", headers={"Authorization": "Bearer open"})[0] == 401
        token = {"Authorization": "Bearer open-sesame"}
        assert send(f"{url}/report", {"id": 0, "reward": 1}, token)[0] == 409
        assert send(f"{url}/end", {"obs": OBS, "episode": "north"}, token)[0] == 200
        server.terminate()
        assert server.wait(60) == 0
    with hookrl.Live(hookrl.load(tmp_path), tmp_path) as live:
        pass
    assert [live.status()[x] for x in ("timestep", "episode_return_mean")] == [1, 7]


@pytest.mark.slow
def test_graphs_and_texts_are_served_and_learnt_from(tmp_path):
    space = spaces.Dict({name: VARYING[name] for name in ("Graph", "Text")})
    policy = make({**AT_ONCE, **LIMITS}, obs=space, actions=spaces.Discrete(9))
    policy.save(tmp_path)
    graph = {"nodes": [[0, 1], [1, 0]], "edges": [2], "edge_links": [[0, 1]]}
    obs = {"Graph": graph, "Text": "a c"}
    action = policy.compute_single_action(obs, explore=False)[0]
    with served(tmp_path, "--learn", "--no-explore") as (server, url):
        assert send(f"{url}/act", {"obs": obs}) == (200, {"id": 0, "action": action})
        crowded = {**obs, "Graph": {**graph, "nodes": [[0, 0]] * 6}}
        status, answer = send(f"{url}/act", {"obs": crowded})
        assert status == 422 and "model.max_items is 5" in answer["error"]
        assert send(f"{url}/report", {"id": 0, "reward": 7})[0] == 200
        assert send(f"{url}/end", {"obs": obs})[0] == 200
        server.terminate()
        assert server.wait(60) == 0
    assert hookrl.load(tmp_path).num_grad_updates == 1


def test_another_address_needs_a_token(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("HOOKRL_TOKEN", False)
    assert main(["serve", str(tmp_path), "--host", "plant.example"]) == 2
    assert "needs a token" in capsys.readouterr().err


@pytest.mark.slow
def test_a_client_trains_cartpole_across_a_kill(tmp_path):
    env, command = gym.make("CartPole-v1"), [sys.executable, ROOT / "tests/support/client.py"]
    hookrl.get_policy("ppo")(env.observation_space, env.action_space, {"seed": 0}).save(tmp_path)
    with contextlib.ExitStack() as stack:
        with served(tmp_path, "--learn") as (_, url):
            client = stack.enter_context(subprocess.Popen([*command, url], stdout=subprocess.PIPE))
            stack.callback(client.kill)
            returns = [float(client.stdout.readline()) for _ in range(150)]
        with served(tmp_path, "--learn", f"--port={url.rpartition(':')[2]}"):
            returns += map(float, client.stdout)
            assert client.wait() == 0
            status = send(f"{url}/status")[1]
    assert np.mean(returns[-10:]) >= 475
    assert 0 <= status["decisions"] - sum(returns) <= 1
    print(f"{sum(returns):,.0f} steps")
