"""The two-step game of the QMIX paper (Rashid et al. 2018, section 5), where `qmix` beats `vdn`.

The first agent's first action picks a matrix game. In one, every joint action pays 7. The other
pays 8 if both agents take action 1, and 0 or 1 if not. A sum of two values cannot represent that.
"""

from gymnasium import spaces
from pettingzoo import ParallelEnv

import hookrl

PAYOFFS = {1: [[7, 7], [7, 7]], 2: [[0, 1], [1, 8]]}
# As in the paper, the agents act at random all through training.
CONFIG = {
    "exploration_config.final_epsilon": 1.0,
    "lr": 5e-4,
    "target_network_update_freq": 400,
    "num_steps_sampled_before_learning_starts": 100,
    "rollout_fragment_length": 2,
}


class TwoStepGame(ParallelEnv):
    possible_agents = ("first", "second")

    def observation_space(self, agent):
        return spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def both(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.agents, self.game = list(self.possible_agents), 0
        return self.both(self.game), self.both({})

    def step(self, actions):
        if self.game == 0:
            self.game, reward = 1 + actions["first"], 0
        else:
            self.agents, reward = [], PAYOFFS[self.game][actions["first"]][actions["second"]]
        return tuple(map(self.both, (self.game, reward, not self.agents, False, {})))


def score(mixer, seed=0, steps=10_000):
    env = TwoStepGame()
    config = {**CONFIG, "seed": seed, "extensions.qmix.mixer": mixer}
    policy = hookrl.get_policy("simple_q")(
        env.observation_space("first"),
        env.action_space("first"),
        config,
        hooks=["agent_id", "qmix"],
        agents=hookrl.describe_agents(env),
    )
    hookrl.train(policy, TwoStepGame, steps)
    return hookrl.evaluate(policy, TwoStepGame, episodes=1).mean_return


if __name__ == "__main__":
    for mixer in ("vdn", "qmix"):
        print(f"{mixer} scores {score(mixer):.0f}")
