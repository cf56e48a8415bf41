"""Action distributions. Inherit from `Distribution` to write another."""

from hookrl.core.models.distributions import (
    Bernoulli,
    Categorical,
    Deterministic,
    DiagGaussian,
    Distribution,
    MultiCategorical,
    Nested,
    SquashedGaussian,
)

__all__ = [
    "Bernoulli",
    "Categorical",
    "Deterministic",
    "DiagGaussian",
    "Distribution",
    "MultiCategorical",
    "Nested",
    "SquashedGaussian",
]
