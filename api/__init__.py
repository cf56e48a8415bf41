"""Reinforcement learning for TensorFlow: every algorithm a plugin, every part of it a hook.

Names are imported when they are first used, so that `import hookrl` doesn't import TensorFlow.
"""

import lazy_loader as _lazy_loader

from hookrl.core.base import startup as _startup

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)

_startup.offer_flags()
