"""`hookrl.plot`, and progress and plots in a notebook."""

import shutil

import gymnasium as gym
import pytest

import hookrl
from hookrl import HookRLError
from hookrl._cli.main import main
from support import AT_ONCE, EAGER, close, make, told

SHORT = {**EAGER, "num_envs": 1, "rollout_fragment_length": 4, "num_epochs": 1}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, results = tmp_path_factory.mktemp("runs"), {}

    def short():
        return gym.make("CartPole-v1", max_episode_steps=2)

    for name, config in (("dqn", {**EAGER, **AT_ONCE}), ("ppo", SHORT)):
        policy = make(config, algorithm=name, env=short())
        settings = {"report_every": 4, "eval_every": 4, "eval_episodes": 1}
        results[name] = hookrl.train(policy, short, 8, out=root / name, **settings)
    return root, results


def legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_several_metrics_with_labels(runs):
    root, results = runs
    with told("dqn has no value of entropy, so that panel leaves it out"):
        figure = hookrl.plot([root / "dqn", root / "ppo"], ["loss", "entropy"], ["$1", "_mine"])
    losses, entropies = figure.axes
    assert (legend(losses), legend(entropies)) == (["$1", "_mine"], ["_mine"])
    close(
        entropies.lines[0].get_xydata(),
        [[x["timestep"], x["entropy"]] for x in results["ppo"].metrics],
    )
    assert entropies.lines[0].get_color() == losses.lines[1].get_color()
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_result_is_drawn_without_a_folder(runs):
    result = runs[1]["dqn"]
    close(
        hookrl.plot(result, "loss").axes[0].lines[0].get_ydata(),
        [x["loss"] for x in result.metrics],
    )


@pytest.mark.parametrize(
    ("name", "titles"),
    [
        ("dqn", ["loss", "ε of exploration", "value estimate (mean_q)"]),
        ("ppo", ["policy_loss", "vf_loss", "entropy", "value estimate (mean_value)"]),
    ],
)
def test_the_health_view(runs, name, titles):
    panels = {axes.get_title(): axes for axes in hookrl.plot(runs[0] / name, health=True).axes}
    assert {*titles, "learning rate"} <= panels.keys()
    assert legend(panels["return"]) == ["episode_return_mean", "eval_return_mean"]
    close(panels["return"].lines[1].get_ydata(), [2, 2])


def test_mistakes_are_named(runs):
    for keywords, message in (
        ({"labels": ["a", "b"]}, "2 labels for 1 folders"),
        ({"metric": "los"}, "Did you mean loss"),
        ({"metric": "loss", "health": True}, "chooses its own metrics"),
    ):
        with pytest.raises(HookRLError, match=message):
            hookrl.plot(runs[0] / "dqn", **keywords)


def test_the_commands_flags(runs, tmp_path):
    flags = ["--metric", "loss", "--metric", "mean_q", "--label", "my agent"]
    assert main(["plot", str(runs[0] / "dqn"), *flags, "--out", str(tmp_path / "a.svg")]) == 0
    text = (tmp_path / "a.svg").read_text()
    assert all(part in text for part in ("loss", "mean_q", "my agent"))
    assert "episode_return_mean" not in text
    shutil.copytree(runs[0] / "ppo", tmp_path / "ppo")
    assert main(["plot", str(tmp_path / "ppo"), "--health", "--out", str(tmp_path / "b.svg")]) == 0
    assert "learning rate" in (tmp_path / "b.svg").read_text()


CELL = """
import gymnasium as gym, hookrl
env = gym.make("CartPole-v1")
policy = hookrl.get_policy("simple_q")(env.observation_space, env.action_space)
hookrl.plot(hookrl.train(policy, env, 2000, progress=True))
"""


@pytest.mark.slow
def test_a_notebook_shows_a_bar_and_a_picture(tmp_path):
    from jupyter_client import KernelManager

    manager, messages = KernelManager(transport="ipc", ip=str(tmp_path / "k")), []
    manager.start_kernel()
    client = manager.blocking_client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        reply = client.execute_interactive(CELL, output_hook=messages.append, timeout=300)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    printed = "".join(each["content"].get("text", "") for each in messages)
    assert "\r100%|" in printed and "2,000/2,000 steps" in printed
    assert any("image/png" in each["content"].get("data", ()) for each in messages)
