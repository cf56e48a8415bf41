"""A conformance kit for plugins. In a pytest file:

class TestMine(hookrl.testing.Conformance):
    algorithm = "my_algo"
"""

from hookrl.testing._conformance import Conformance

__all__ = ["Conformance"]
