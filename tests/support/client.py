"""Plays CartPole through `hookrl serve`, with rewards that are late and shuffled: client.py URL.

It prints each episode's return, and ends once ten in a row average 475. It waits for a server
that is down.
"""

import http.client
import json
import random
import sys
import time
import urllib.error
import urllib.request

import gymnasium as gym

# No proxy of the environment's gets these requests.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def send(url, body=None, headers=None):
    """The status and the JSON of the answer."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    try:
        with OPENER.open(urllib.request.Request(url, data, headers or {}), timeout=60) as answer:
            return answer.status, json.load(answer)
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)


def call(url, **body):
    """A call whose answer was lost may have taken effect, so it may be refused the second time."""
    for attempt in range(1200):
        try:
            status, answer = send(url, body)
        except (OSError, ValueError, http.client.HTTPException):
            time.sleep(0.1)
            continue
        assert status == 200 or (attempt and status in (404, 409)), answer
        return answer
    raise TimeoutError


def main(url):
    env, rng, owed, returns = gym.make("CartPole-v1"), random.Random(0), [], []
    while sum(returns[-10:]) < 4750 and sum(returns) < 200_000:
        (obs, _), episode, total, ended = env.reset(seed=len(returns)), len(returns), 0, False
        while not ended:
            decision = call(f"{url}/act", obs=obs.tolist(), episode=episode)
            obs, reward, terminated, truncated, _ = env.step(decision["action"])
            total, ended = total + reward, terminated or truncated
            owed.append({"id": decision["id"], "reward": reward})
            if len(owed) > 10:
                call(f"{url}/report", **owed.pop(rng.randrange(len(owed))))
        call(f"{url}/end", episode=episode, obs=obs.tolist(), truncated=not terminated)
        returns.append(total)
        print(total, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
