"""`--config` with a file of RL Baselines3 Zoo or of RLlib."""

import argparse
import json
import math
import shlex
import textwrap

import gymnasium as gym
import numpy as np
import pytest

import hookrl
from hookrl._cli import building
from hookrl._cli.foreign.detection import translate
from hookrl._cli.main import main
from hookrl.core.config.files import read_config_file
from hookrl.core.config.options import leaf_keys
from support import ROOT, close, told, without_updates

ZOO = ROOT / "tests/support/zoo_configs"


def config_from(path, algorithm, env="CartPole-v1", steps=None):
    """All keys as the policy would have them, and the rest of the translation."""
    config = hookrl.get_policy(algorithm).algorithm.Config()
    translated = translate(read_config_file(path), algorithm, config, env, steps)
    return {key: x for key, x, _ in leaf_keys(config.replace(translated.file.values))}, translated


@pytest.fixture
def file(tmp_path):
    def write(text, name="theirs.yml"):
        (tmp_path / name).write_text(textwrap.dedent(text))
        return tmp_path / name

    return write


def built(algorithm, env, path, *flags):
    parser = argparse.ArgumentParser()
    building.add_config_flags(parser)
    arguments = parser.parse_args(["--config", str(path), "--set=execution=eager", *flags])
    return building.build(argparse.Namespace(algorithm=algorithm, env=env, **vars(arguments)))


def has(config, wanted):
    assert {key: config[key] for key in wanted} == wanted


def test_ppos_entry_with_its_schedules_over_the_steps_that_are_run():
    config, translated = config_from(ZOO / "ppo.yml", "ppo")
    assert translated.steps == 100_000
    has(config, {"num_envs": 8, "rollout_fragment_length": 32, "minibatch_size": 256})
    has(config, {"num_epochs": 20, "lambda_": 0.8, "lr_schedule": [[0, 1e-3], [100_000, 0]]})
    has(config_from(ZOO / "ppo.yml", "ppo", steps=500)[0], {"clip_param": [[0, 0.2], [500, 0]]})


def test_dqns_entry_is_their_dqn():
    wanted = {
        "double_q": False,
        "dueling": False,
        "grad_clip": 10,
        "train_batch_size": 64,
        "rollout_fragment_length": 256,
        "updates_per_iteration": 128,
        "target_network_update_freq": 10,
        "model.fcnet_hiddens": [256, 256],
        "exploration_config.epsilon_timesteps": 8000,  # 0.16 of 50,000.
        "exploration_config.random_timesteps": 1000,
        "num_steps_sampled_before_learning_starts": 1000,
    }
    has(config_from(ZOO / "dqn.yml", "dqn")[0], wanted)


def test_what_an_entry_leaves_out_has_their_default(file):
    path = file("{policy: MlpPolicy, n_timesteps: 10}")
    has(config_from(path, "ppo")[0], {"num_envs": 1, "rollout_fragment_length": 2048})
    has(config_from(path, "sac")[0], {"replay_buffer_config.capacity": 1_000_000})
    wanted = {"exploration_config.stddev": 0, "model.fcnet_hiddens": [400, 300]}
    has(config_from(path, "ddpg")[0], wanted)
    wanted = {"critic_hiddens": [1024, 1024], "replay_buffer_config.capacity": 1_000_000}
    has(config_from(path, "crossq")[0], {**wanted, "exploration_config.random_timesteps": 100})
    has(config_from(path, "a2c")[0], {"rmsprop_epsilon": pytest.approx(1e-10, rel=1e-6, abs=0)})


def test_a_recurrent_entry_has_the_defaults_of_recurrent_ppo(file):
    wanted = {"model.lstm_cell_size": 256, "minibatch_size": 128, "rollout_fragment_length": 128}
    has(config_from(file("policy: MlpLstmPolicy"), "ppo")[0], {**wanted, "model.max_seq_len": 128})


@pytest.mark.parametrize(
    ("algorithm", "more", "stddev"),
    [("ppo", "", 1), ("a2c", "policy_kwargs: dict(log_std_init=-2)", math.exp(-2))],
)
def test_the_first_standard_deviation_is_in_the_environments_units(file, algorithm, more, stddev):
    policy = built(algorithm, "Pendulum-v1", file(f"policy: MlpPolicy\n{more}")).policy
    drawn = policy.compute_actions(np.zeros((2000, 3)))[0]
    # Half of a normal distribution lies within 0.6745 of its standard deviations.
    close(np.median(np.abs(drawn)), 0.6745 * stddev, atol=0.1 * stddev)


@pytest.mark.parametrize(
    ("algorithm", "text", "wanted"),
    [
        ("ppo", "normalize: true", {"observation_filter": "MeanStdFilter", "normalize_rewards": 1}),
        (
            "ppo",
            """normalize: "{'norm_obs': False, 'norm_reward': True}" """,
            {"observation_filter": "NoFilter", "normalize_rewards": True},
        ),
        ("ppo", "target_kl: 0.02, frame_stack: 4", {"target_kl": 0.03, "model.framestack": 4}),
        (
            "ppo",
            'policy_kwargs: "dict(ortho_init=False, activation_fn=nn.ReLU,\n'
            '   net_arch=[dict(pi=[9, 8], vf=[9, 8])],)"',
            {
                "model.fcnet_hiddens": [9, 8],
                "model.fcnet_activation": "relu",
                "model.fcnet_kernel_initializer": "fan_in_uniform",
            },
        ),
        ("td3", "policy_kwargs: {net_arch: {pi: [9], qf: [9]}}", {"model.fcnet_hiddens": [9]}),
        (
            "crossq",
            'policy_kwargs: "dict(net_arch=dict(pi=[9], qf=[20]), batch_norm_momentum=0.5)"',
            {"model.fcnet_hiddens": [9], "critic_hiddens": [20], "renorm_momentum": 0.5},
        ),
        ("crossq", 'policy_kwargs: "dict(net_arch=[9])"', {"critic_hiddens": [9]}),
        ("ppo", "n_timesteps: 10, clip_range_vf: lin_0.2", {"vf_clip_param": [[0, 0.2], [10, 0]]}),
        ("ppo", "clip_range_vf: 0.2, verbose: 1", {"vf_clip_param": 0.2}),
        ("ppo", "normalize: {clip_obs: 10.0}", {"observation_filter": "MeanStdFilter"}),
        ("a2c", "use_rms_prop: False", {"rmsprop_epsilon": None}),
        (
            "a2c",
            'policy_kwargs: "dict(optimizer_class=RMSpropTFLike, optimizer_kwargs=dict(eps=0.1))"',
            {"rmsprop_epsilon": 0.1},
        ),
        (
            "dqn",
            "env_wrapper: [a.AtariWrapper: {clip_reward: False, terminal_on_life_loss: no}]",
            {"clip_rewards": False},
        ),
        ("sac", "ent_coef: 0.1", {"initial_alpha": 0.1, "alpha_lr": 0}),
        (
            "sac",
            "ent_coef: auto_0.1, target_entropy: auto",
            {"initial_alpha": 0.1, "alpha_lr": None},
        ),
        (
            "sac",
            "n_envs: 3, train_freq: [4, step], gradient_steps: -1, n_steps: 2",
            {"rollout_fragment_length": 4, "updates_per_iteration": 12, "n_step": 2},
        ),
        (
            "td3",
            "noise_type: ornstein-uhlenbeck, noise_std: 0.5",
            {"exploration_config.stddev": 0.05, "exploration_config.ou_theta": 0.0015},
        ),
        (
            "tqc",
            'policy_kwargs: "dict(n_critics=1)", top_quantiles_to_drop_per_net: 5',
            {"num_critics": 1, "dropped_quantiles": 5},
        ),
    ],
)
def test_a_setting_keeps_its_meaning(file, algorithm, text, wanted):
    has(config_from(file(f"Mine-v0: {{policy: MlpPolicy, {text}}}"), algorithm)[0], wanted)


def test_the_entry_is_chosen_by_the_environment(file):
    path = file("""
        atari:
          env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
          policy: CnnPolicy
        Ant-v3: &mujoco {policy: MlpPolicy, gamma: 0.5}
        Swimmer-v3: {<<: *mujoco, n_envs: 2}
    """)
    has(config_from(path, "ppo", "Swimmer-v5")[0], {"gamma": 0.5, "num_envs": 2})
    with told("lost life"):
        config = config_from(path, "ppo", "ALE/Pong-v5")[0]
    has(config, {"clip_rewards": True, "model.fcnet_hiddens": [512], "vf_share_layers": True})
    with pytest.raises(hookrl.HookRLError, match=r"no entry for 'Swimer'. Did you mean Swimmer-v3"):
        config_from(path, "ppo", "Swimer")


def test_every_setting_that_cannot_be_followed_is_named_and_nothing_is_run(file, tmp_path):
    path = file(f"""
        policy: MlpPolicy
        gama: 0.5
        policy_kwargs: "dict(features_extractor_class=open('{tmp_path}/ran', 'w'),
           net_arch=dict(pi=[4], vf=[5]))"
    """)
    with pytest.raises(hookrl.HookRLError, match="cannot be followed") as caught:
        config_from(path, "ppo")
    for part in ("gama (line 3)", "Did you mean gamma", "make_encoder", "pi is [4] and vf is [5]"):
        assert part in str(caught.value)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("algorithm", "text", "named"),
    [
        ("ppo", "policy: my.Custom", "my.Custom is no built-in"),
        ("ppo", "policy: my.MlpPolicy", "my.MlpPolicy is no built-in"),
        ("ppo", "n_timesteps: 1, policy_kwargs: my.KWARGS", "must be a plain dict"),
        ("ppo", "n_timesteps: 1, normalize: {clip_obs: 5}", "normalize.clip_obs"),
        ("ppo", "n_timesteps: 1, policy_kwargs: dict(optimizer_class=th.optim.SGD)", "for SGD"),
        ("dqn", "n_timesteps: 1, env_wrapper: [a.AtariWrapper: {screen_size: 42}]", "screen_size"),
        ("sac", "n_timesteps: 1, train_freq: [1, episode], gradient_steps: 9", "Give it in steps"),
        ("sac", "n_timesteps: 1, noise_type: normal", "noise_type"),
        ("ppo", "num_workers: 0, model: {custom_model: mine}", "custom_model.*make_model"),
        ("ppo", "num_workers: 0, use_critic: false", "use_critic"),
        ("ppo", "num_workers: 0, model_config: {fusion: 2}", "fusion"),
        ("ppo", "num_workers: 0, lr: {grid_search: [1, 2]}", "hookrl tune"),
        ("sac", "q_model_config: {fcnet_hiddens: [3]}", "q_model_config.*make_critic"),
    ],
)
def test_a_setting_whose_loss_would_change_training_is_refused(file, algorithm, text, named):
    with pytest.raises(hookrl.HookRLError, match=named):
        config_from(file(f"{{{text}}}"), algorithm)


def test_updates_after_each_episode_follow_the_entrys_time_limit(file):
    path = file("""
        policy: MlpPolicy
        env_wrapper: [gymnasium.wrappers.time_limit.TimeLimit: {max_episode_steps: 500}]
        train_freq: [2, episode]
        gradient_steps: 64
    """)
    with told("counts as its time limit"):
        config, translated = config_from(path, "sac")
    has(config, {"rollout_fragment_length": 1000, "updates_per_iteration": 64})
    assert translated.wrappers[0][1] == "gymnasium.wrappers:TimeLimit(max_episode_steps=500)"


def test_the_flags_that_are_asked_for_apply_the_entrys_wrappers(file, tmp_path):
    (tmp_path / "mine.py").write_text("def Named(env, name): return env if name == 'no' else None")
    path = file("""
        policy: MlpPolicy
        env_kwargs: {is_slippery: FALSE, map_name: "4x4"}
        env_wrapper:
          - rl_zoo3.wrappers.FrameSkip: {skip: 2}
          - gymnasium.wrappers.transform_observation.FlattenObservation
          - gymnasium.wrappers.ReshapeObservation: {shape: [2, 8]}
          - mine.Named: {name: "no"}
    """)
    with pytest.raises(hookrl.HookRLError, match="no code is taken from a file") as caught:
        built("dqn", "FrozenLake-v1", path)
    flags = str(caught.value).partition("Pass ")[2].replace("mine:", f"{tmp_path}/mine.py:")
    env = built("dqn", "FrozenLake-v1", path, *shlex.split(flags)).env()
    env.reset()
    assert np.argwhere(env.step(2)[0]).tolist() == [[0, 2]]  # Two cells to the right.


def test_a_model_of_ones_own_replaces_the_files_layers_but_not_a_flags(file, tmp_path):
    (hooks := tmp_path / "own_model.py").write_text(
        "import hookrl, keras\n"
        "@hookrl.hookimpl\n"
        "def make_model(): return keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])"
    )
    path = file("policy: MlpPolicy\npolicy_kwargs: dict(net_arch=[9])")
    assert len(built("dqn", "CartPole-v1", path, f"--hook={hooks}").policy.model.weights) == 2
    with pytest.raises(hookrl.HookRLError, match="fcnet_hiddens has no effect"):
        built("dqn", "CartPole-v1", path, f"--hook={hooks}", "--set=model.fcnet_hiddens=[7]")


def test_a_buffer_for_hindsight_becomes_the_extension(file):
    path = file("""
        policy: MultiInputPolicy
        replay_buffer_class: HerReplayBuffer
        replay_buffer_kwargs: dict(goal_selection_strategy='final', n_sampled_goal=3)
    """)
    config, translated = config_from(path, "sac")
    assert translated.hooks == ("her",)
    has(config, {"extensions": {"her": {"strategy": "final", "relabel_fraction": 0.75}}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rate: lin_fast", "line 3: learning_rate must be a number"),
        ("n_epochs: 0", "line 3: num_epochs must be at least 1"),
        ('policy_kwargs: "dict(net_arch=[4"', "line 3: policy_kwargs cannot be read"),
    ],
)
def test_a_bad_value_gets_its_line(file, text, message, capsys):
    path = file(f"CartPole-v1:\n  policy: MlpPolicy\n  {text}")
    assert main(["train", "ppo", "CartPole-v1", "--config", str(path)]) == 2
    assert message in capsys.readouterr().err


EXPERIMENT = """
    cartpole-ppo:
      env: CartPole-v1
      run: PPO
      stop: {sampler_results/episode_reward_mean: 150, timesteps_total: 16}
      config:
        framework: torch
        env_config: {max_episode_steps: 2}
        num_workers: 0
        num_envs_per_worker: 2
        rollout_fragment_length: auto
        train_batch_size: 16
        sgd_minibatch_size: 8
        num_sgd_iter: 3
        lambda: 0.5
        lr: [[0, 0.1], [100, 0.01]]
        vf_clip_param: 10
        kl_coeff: 0.3
        model: {fcnet_hiddens: [4], vf_share_layers: true, max_seq_len: 20}
        execution: eager
"""


@pytest.mark.filterwarnings("always:These settings")
def test_an_experiment_of_rllib_trains_in_its_environment_for_its_steps(file, tmp_path, capsys):
    flags = ["--config", str(file(EXPERIMENT)), "--out", str(tmp_path / "run"), "--eval-every", "0"]
    assert main(["train", "ppo", *flags, "--json"]) == 0
    printed = capsys.readouterr()
    has(json.loads(printed.out), {"timestep": 16, "num_grad_updates": 6, "episode_len_mean": 2})
    assert [line.split(":")[0].strip() for line in printed.err.splitlines()[1:]] == [
        "stop.sampler_results/episode_reward_mean"
    ]
    wanted = {"lambda_": 0.5, "vf_clip_param": None, "vf_share_layers": True, "lr_decay": 0}
    wanted |= {"vf_loss_limit": 10, "adaptive_kl_coeff": 0.3}
    has(hookrl.load(tmp_path / "run").config, wanted)


def test_rllibs_keys_for_replay(file):
    keys = {
        "num_rollout_workers": 2,
        "rollout_fragment_length": 4,
        "train_batch_size": 16,
        "training_intensity": 4,
        "epsilon": [[0, 1], [50, 0.1]],
        "replay_buffer_config": {"type": "PrioritizedEpisodeReplayBuffer", "alpha": 0.5},
        "model": {"conv_filters": [[16, [4, 4], 2]]},
    }
    wanted = {
        "num_env_runners": 2,
        "updates_per_iteration": 3,  # RLlib counts 4 × 12 steps, in batches of 16.
        "exploration_config.epsilon_schedule": [[0, 1], [50, 0.1]],
        "replay_buffer_config.prioritized_replay": True,
        "replay_buffer_config.prioritized_replay_alpha": 0.5,
        "model.conv_filters": [[16, 4, 2]],
    }
    has(config_from(file(json.dumps(keys), "params.json"), "dqn")[0], wanted)


@pytest.mark.parametrize(
    ("algorithm", "env", "text", "wanted"),
    [
        (
            "dqn",
            "A-v0",
            "training_intensity: 1, rollout_fragment_length: 4, train_batch_size: 32",
            {"rollout_fragment_length": 32, "updates_per_iteration": 1},
        ),
        ("dqn", "A-v0", "rollout_fragment_length: auto, n_step: 3", {"rollout_fragment_length": 3}),
        (
            "dqn",
            "A-v0",
            "hiddens: [7], model: {fcnet_hiddens: [9]}",
            {"model.fcnet_hiddens": [9, 7]},
        ),
        ("ppo", "A-v0", "kl_target: 0.1", {"adaptive_kl_coeff": 0.2, "adaptive_kl_target": 0.1}),
        ("ppo", "A-v0", "clip_rewards: 10.0", {"clip_rewards": 10}),
        (
            "ppo",
            "A-v0",
            "model: {framestack: true}",
            {"model.framestack": 1, "clip_rewards": False},
        ),
        ("ppo", "ALE/Pong-v5", "model: {framestack: true}", {"model.framestack": 4}),
        (
            "ppo",
            "ALE/Pong-v5",
            "model: {framestack: false}",
            {"model.framestack": 1, "clip_rewards": True},
        ),
        ("ppo", "A-v0", "kl_coeff: 1, kl_target: 1, use_kl_loss: no", {"adaptive_kl_coeff": 0}),
        (
            "ppo",
            "A-v0",
            "use_gae: true, model_config: {fcnet_hiddens: [3]}",
            {"model.fcnet_hiddens": [3]},
        ),
        (
            "impala",
            "A-v0",
            "vf_loss_coeff: 0.5, opt_type: rmsprop",
            {"vf_loss_coeff": 0.25, "rmsprop_epsilon": 0.1},
        ),
    ],
)
def test_a_setting_of_rllib_keeps_its_meaning(file, algorithm, env, text, wanted):
    has(config_from(file(f"{{framework: torch, {text}}}"), algorithm, env)[0], wanted)


def test_an_environments_keywords_are_never_taken_as_unset(file):
    path = file("{framework: torch, horizon: 9, env_config: {a: auto, b: -1, c: null, d: '1'}}")
    wanted = {"a": "auto", "b": -1, "c": None, "d": "1", "max_episode_steps": 9}
    assert config_from(path, "ppo")[1].env.keywords == wanted


def test_impalas_fragments_keep_their_length(file):
    path = file("{rollout_fragment_length: 50, train_batch_size: 500, num_workers: 128}")
    with told("fragments that are ready"):
        has(config_from(path, "impala")[0], {"rollout_fragment_length": 50, "num_env_runners": 128})


def test_a_batch_keeps_its_size_when_a_flag_changes_the_runners(file):
    path = file("{train_batch_size: 64, num_workers: 32}")
    config = built("ppo", "CartPole-v1", path, "--set=num_env_runners=0").policy.config
    assert config.rollout_fragment_length == 64


def test_a_flag_for_epsilon_wins_over_the_files_schedule(file):
    flag = "--set=exploration_config.final_epsilon=0.5"
    config = built("dqn", "CartPole-v1", file("epsilon: [[0, 1], [9, 0]]"), flag).policy.config
    has(config.exploration_config, {"epsilon_schedule": None, "final_epsilon": 0.5})


def test_rllibs_filters_are_padded_but_for_the_last(file):
    path = file("""
        model: {conv_filters: [[2, [8, 8], 4], [3, [4, 4], 2], [5, [11, 11], 1]]}
    """)
    frames, values = gym.spaces.Box(0, 255, (84, 84, 1), np.uint8), config_from(path, "dqn")[1]
    keys = {**values.file.values, "execution": "eager", "dueling": False}
    model = hookrl.get_policy("dqn")(frames, gym.spaces.Discrete(2), keys).model
    # 84 becomes 21, 11 and 1, so the two outputs read 5 features.
    assert [tuple(each.shape) for each in model.weights][-2:] == [(5, 2), (2,)]


@without_updates
def test_a_file_of_our_own_with_a_typo_is_still_an_error(file, capsys):
    assert main(["train", "ppo", "CartPole-v1", "--config", str(file("gama: 0.5"))]) == 2
    assert "Did you mean gamma" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:These settings")
@pytest.mark.parametrize(
    ("algorithm", "env", "lowest"),
    [
        ("ppo", "CartPole-v1", 400),
        ("dqn", "CartPole-v1", 100),  # Random actions last 22 steps.
        ("sac", "Pendulum-v1", -300),  # They get -1,200.
        ("td3", "Pendulum-v1", -300),
    ],
)
def test_the_zoos_configs_train_unedited(algorithm, env, lowest, tmp_path):
    flags = ["--config", str(ZOO / f"{algorithm}.yml"), "--out", str(tmp_path), "--seed", "0"]
    assert main(["train", algorithm, env, *flags]) == 0
    assert hookrl.evaluate(hookrl.load(tmp_path), env, 20, seed=1).mean_return > lowest
