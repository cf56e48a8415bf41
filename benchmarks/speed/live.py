"""How fast a live system is answered while it learns, and its memory. Run it on an idle machine."""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

import hookrl

CLIENTS, SECONDS = 32, 15


def small_dqn() -> Any:
    env = gym.make("CartPole-v1")
    return hookrl.get_policy("dqn")(env.observation_space, env.action_space, {"seed": 0})


def decisions(folder: Path, count: int) -> None:
    """One thread calls as fast as it can, and the rewards come ten decisions late."""
    env, seconds, owed, sizes = gym.make("CartPole-v1"), np.ones(count), [], []
    with hookrl.Live(small_dqn(), folder) as live:
        obs, _ = env.reset(seed=0)
        for number in range(count):
            started = time.perf_counter()
            decision = live.act(obs)
            seconds[number] = time.perf_counter() - started
            obs, reward, terminated, truncated, _ = env.step(decision.action)
            owed.append((decision.id, reward))
            if len(owed) > 10:
                live.report(*owed.pop(0))
            if terminated or truncated:
                live.end(0, obs, not terminated)
                obs, _ = env.reset()
            if (number + 1) % (count // 5) == 0:
                sizes.append(psutil.Process().memory_info().rss // 10**6)
    median, high, longest = 1000 * np.quantile(seconds, [0.5, 0.99, 1])
    print(f"act: median {median:.2f} ms, 99th percentile {high:.2f} ms, longest {longest:.0f} ms")
    print(f"MB after each fifth: {sizes}\n{live.status()}")


async def client(port: int, name: int, until: float) -> int:
    """It keeps its connection, and spends next to nothing itself. Returns its requests."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def call(path: str, **body: Any) -> Any:
        text = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(text)}"
        writer.write(f"{head}\r\n\r\n{text}".encode())
        answer = (await reader.readuntil(b"\r\n\r\n")).decode()
        assert answer.startswith("HTTP/1.1 200"), answer
        return json.loads(await reader.readexactly(int(re.findall(r"length: (\d+)", answer)[0])))

    count = 0
    while time.perf_counter() < until:
        decision = await call("/act", obs=[0.01 * (count % 9), 0, 0.1, 0], episode=name)
        await call("/report", id=decision["id"], reward=decision["action"])
        count += 2
    writer.close()
    return count


def requests(folder: Path) -> None:
    async def all_clients(port: int) -> int:
        until = time.perf_counter() + SECONDS
        return sum(await asyncio.gather(*(client(port, name, until) for name in range(CLIENTS))))

    small_dqn().save(folder)
    command = [sys.executable, "-m", "hookrl", "serve", str(folder), "--learn", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.findall(r":(\d+)", server.stdout.readline())[0])
            print(f"{asyncio.run(all_clients(port)) / SECONDS:,.0f} requests a second")
        finally:
            server.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decisions", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as scratch:
        decisions(Path(scratch, "run"), parser.parse_args().decisions)
        requests(Path(scratch, "served"))
