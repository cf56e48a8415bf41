"""`load`, which joins checkpoints to the registry."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hookrl.core.policy import checkpoint
from hookrl.core.policy.policy import Policy
from hookrl.registry.policies import Resolver


def load(path: str | os.PathLike[str], hooks: Sequence[Any] = ()) -> Policy:
    """The policy that `policy.save` wrote to a folder.

    Installed extensions come back by name. Any other hook must be passed again, since no code is
    ever taken from the folder.
    """
    return checkpoint.load(Path(path), hooks, Resolver())
