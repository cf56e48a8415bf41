"""`--config` with a file of RL Baselines3 Zoo or of RLlib."""

import json
import textwrap

import pytest

import hookrl
from hookrl._cli.foreign.detection import translate
from hookrl._cli.main import main
from hookrl.core.config.files import read_config_file
from hookrl.core.config.options import leaf_keys
from support import ROOT, told, without_updates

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


def test_a_key_without_a_counterpart_is_named_and_nothing_is_run(file, tmp_path):
    path = file(f"""
        policy: MlpPolicy
        use_sde: true
        gama: 0.5
        env_wrapper: [{{mine.wrappers.Skip: {{frames: 2}}}}]
        policy_kwargs: "dict(log_std_init=open('{tmp_path}/ran', 'w'),
           net_arch=dict(pi=[4], vf=[5]))"
    """)
    with told("no exact counterpart") as messages:
        config_from(path, "ppo")
    for part in ("use_sde", "Did you mean gamma", "log_std_init: not used", "actor's layers"):
        assert part in messages[0]
    assert "--wrapper 'mine.wrappers:Skip(frames=2)'" in messages[0]
    assert not (tmp_path / "ran").exists()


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
        "vf_clip_param",
        "stop.sampler_results/episode_reward_mean",
        "framework",
    ]
    wanted = {"lambda_": 0.5, "vf_clip_param": None, "vf_share_layers": True, "gamma": 0.99}
    has(hookrl.load(tmp_path / "run").config, wanted)  # The preset's gamma is 0.98.


def test_rllibs_keys_for_replay(file):
    keys = {
        "num_rollout_workers": 2,
        "rollout_fragment_length": 4,
        "train_batch_size": 16,
        "training_intensity": 6,
        "epsilon": [[0, 1], [50, 0.1]],
        "replay_buffer_config": {"type": "PrioritizedEpisodeReplayBuffer", "alpha": 0.5},
        "model": {"conv_filters": [[16, [4, 4], 2]]},
    }
    wanted = {
        "num_env_runners": 2,
        "updates_per_iteration": 3,  # 6 × 8 steps, in batches of 16.
        "exploration_config.epsilon_schedule": [[0, 1], [50, 0.1]],
        "replay_buffer_config.prioritized_replay": True,
        "replay_buffer_config.prioritized_replay_alpha": 0.5,
        "model.conv_filters": [[16, 4, 2]],
    }
    has(config_from(file(json.dumps(keys), "params.json"), "dqn")[0], wanted)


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
