"""PettingZoo's environments, in which each agent of each copy is a lane."""
