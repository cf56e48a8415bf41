"""Which metrics the health view shows, and which of them share a panel."""

import re
from collections.abc import Sequence

# In the order of the panels, after the returns and the user's own measures.
_STATS = (
    *("entropy", "cur_epsilon", "mean_q", "mean_value", "vf_explained_var"),
    *("episode_cost", "cost_multiplier", "cur_lr"),
)
_TITLES = {
    "cur_epsilon": "ε of exploration",
    "mean_q": "value estimate (mean_q)",
    "mean_value": "value estimate (mean_value)",
    "vf_explained_var": "variance that the values explain",
    "episode_cost": "cost of an episode",
    "cost_multiplier": "λ of the cost",
    "cur_lr": "learning rate",
}


def health_panels(metrics: Sequence[str]) -> dict[str, list[str]]:
    """The metrics of each panel, by its title. In a team each policy's stat is one line."""
    panels: dict[str, list[str]] = {}
    for metric in metrics:
        found = re.fullmatch(r"(?:episode|eval)_(.+)_mean", metric)
        if found and found[1] != "len":
            panels.setdefault(found[1], []).append(metric)
    stats = [metric.rpartition("/")[2] for metric in metrics]
    losses = [stat for stat in stats if stat == "loss" or stat.endswith("_loss")]
    for stat in dict.fromkeys([*losses, *_STATS]):
        if own := [metric for metric, name in zip(metrics, stats, strict=True) if name == stat]:
            panels[_TITLES.get(stat, stat)] = own
    return panels
