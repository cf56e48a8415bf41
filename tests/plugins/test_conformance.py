"""Every built-in passes the kit. One is in the quick tests."""

import pytest
from gymnasium import spaces

from hookrl.testing import Conformance
from support import AMONG_AGENTS, BUILT_IN, EXTENSIONS

QUICK = {"simple_q"}
CASES = {name: {"algorithm": name} for name in BUILT_IN["hookrl.algorithms"]}
CASES |= {name: {"algorithm": "dqn", "hooks": [name]} for name in EXTENSIONS}
# Its temperature steps once in three updates, so from 1 it would not cool down in the kit's steps.
CASES["crossq"]["config"] = {"initial_alpha": 0.05, "critic_hiddens": [32]}
CASES["droq"].update(algorithm="sac", config={"extensions.droq.update_multiplier": 2})
CASES["drq"]["observation_type"] = "image"
CASES["her"]["observation_type"] = "goal"
CASES |= {name: {"algorithm": "dqn", "hooks": [name], "agents": 2} for name in AMONG_AGENTS[:3]}
CASES["central_critic"]["algorithm"] = "sac"
CHOICES = spaces.MultiDiscrete, spaces.MultiBinary, spaces.Tuple
CASES["dqn"]["action_spaces"] = spaces.Discrete, *CHOICES
CASES["sac"]["action_spaces"] = spaces.Discrete, spaces.Box, spaces.Dict, *CHOICES
CASES["td3"]["action_spaces"] = spaces.Box, spaces.Dict
CASES["bc_with_agents"] = {"algorithm": "bc", "hooks": ["agent_id"], "agents": 2}

for name, members in CASES.items():
    marks = [] if name in QUICK else [pytest.mark.slow]
    globals()[f"Test_{name}"] = type(
        f"Test_{name}", (Conformance,), {**members, "pytestmark": marks}
    )
