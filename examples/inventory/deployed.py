"""Orders with an ONNX file alone: python deployed.py policy.onnx SEED... prints its actions."""

import json
import sys
from typing import Any

import onnxruntime
from inventory import play

session = onnxruntime.InferenceSession(sys.argv[1])


def act(obs: Any, info: dict[str, Any]) -> int:
    inputs = {"obs": obs[None], "info_action_mask": info["action_mask"][None]}
    return int(session.run(["action"], inputs)[0][0])


actions = [[day[2] for day in play(act, int(seed))[0]] for seed in sys.argv[2:]]
print(json.dumps({"actions": actions, "has_tensorflow": "tensorflow" in sys.modules}))
