"""`compare`, its statistics and its tables, and how runs are told apart."""

import csv
import functools
import io
import json
import shutil

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import hookrl
from hookrl._cli.main import main
from hookrl._experiments import estimates
from support import AT_ONCE, EAGER, close, make, reference, refused, told
from support.envs import Weather


@pytest.mark.parametrize("case", reference("rliable"))
def test_the_statistics_are_those_of_rliable(case):
    first, second = np.array(case["first"]), np.array(case["second"])
    for name, statistic, samples, noise in (
        ("iqm", estimates.interquartile_mean, [*second], 0.01),
        ("improvement", estimates.improvement, [*second, *first], 0.04),
        ("profile", estimates.shares_above(np.array(case["above"])), [*second], 1.01 / second.size),
    ):
        value, interval = case[name]
        close(statistic(*samples), value)
        close(estimates.bootstrap(statistic, samples), interval, atol=noise)


@given(st.lists(st.floats(-1e3, 1e3), min_size=1, max_size=30))
def test_the_interquartile_mean_is_the_trimmed_mean(scores):
    close(estimates.interquartile_mean(scores), scipy.stats.trim_mean(scores, 0.25))


def test_a_task_with_more_runs_weighs_no_more():
    close(estimates.interquartile_mean([0] * 2, [1] * 6), 0.5)
    close(estimates.improvement([1, 1, 1], [0], [0, 1], [1]), (0.75 + 0) / 2)


@pytest.mark.slow
@pytest.mark.parametrize(("tasks", "stated"), [(1, 0.92), (5, 0.91)])
def test_the_interval_of_ten_runs_covers_the_truth_as_often_as_the_manual_says(tasks, stated):
    rng, means = np.random.default_rng(0), np.linspace(0, 1, tasks)[:, None]
    truth, statistic = means.mean(), estimates.interquartile_mean
    intervals = [
        estimates.bootstrap(statistic, [*rng.normal(means, 0.3, (tasks, 10))], 1000)
        for _ in range(1000)
    ]
    close(np.mean([low <= truth <= high for low, high in intervals]), stated, atol=0.006)


class Shrink:
    def __init__(self, factor):
        self.factor = factor

    @hookrl.hookimpl
    def prepare_batch(self, train_batch):
        train_batch["rewards"] *= self.factor


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    root = tmp_path_factory.mktemp("templates")
    for factor in (0.0, 1.0):
        policy = make({**EAGER, **AT_ONCE}, [Shrink(factor)], env=Weather())
        hookrl.train(policy, Weather, 4, out=root / f"{factor:g}", eval_every=0)
    return root


@pytest.fixture
def write(templates, tmp_path):
    """Gives a folder of runs that have those scores, and rise to them from 0."""

    def runs(name, factor, task, scores, steps=4):
        for seed, score in enumerate(scores):
            folder = tmp_path / name / f"{task}-{steps}-{seed}"
            folder.mkdir(parents=True)
            run = json.loads((templates / str(factor) / "run.json").read_text())
            run["env_name"], run["config"]["seed"] = task, seed + 10 * (steps < 4)
            (folder / "run.json").write_text(json.dumps(run))
            rows = [f"{step},{score * step / 4},0.5\n" for step in range(1, steps + 1)]
            header = "timestep,eval_return_mean,steps_per_second\n"
            (folder / "metrics.csv").write_text(header + "".join(rows))
        return tmp_path / name

    return runs


@pytest.fixture
def study(write):
    write("runs/a", 0, "near", [0, 2]), write("runs/a", 0, "far", [10, 30])
    write("runs/b", 1, "near", [2, 4])
    return write("runs/b", 1, "far", [40, 50]).parent


def test_scores_are_normalised_by_the_range_or_by_references(study):
    found = hookrl.compare(study)
    first, second = found.variants
    assert second.label == "simple_q + Shrink, factor=1" and second.runs == 4
    assert found.references == {"far": (10, 50), "near": (0, 4)} and "range seen" in str(found)
    # The first has 0, 0.5, 0 and 0.5, and the second 0.75, 1, 0.5 and 1.
    close([first.iqm, second.iqm, second.improvement], [0.25, 0.875, (1 + 3.5 / 4) / 2])
    found = hookrl.compare(study, references={"near": (0, 2), "far": (0, 100)})
    close(found.variants[0].iqm, (0.1 + 0.3) / 2)
    assert "references given" in str(found) and "20.0 [-107.1, 147.1]" in str(found)
    with refused("no reference for far"):
        hookrl.compare(study, references={"near": (0, 2)})


def test_unfinished_runs_and_tasks_of_some_variants_are_named_and_left_out(study, write):
    before = hookrl.compare(study).variants[1].iqm
    write("runs/b", 1, "near", [1000], steps=2), write("runs/b", 1, "alone", [7, 9])
    found = hookrl.compare(study)
    assert found.variants[1].iqm == before and found.variants[1].scores["alone"] == [7, 9]
    assert "left out: simple_q + Shrink, factor=1 on near, seed 10" in " ".join(found.notes)
    assert "Not every variant has alone" in " ".join(found.notes)


def test_labels_stay_text_in_every_format(study, tmp_path, capsys):
    labels = ["=a|b_ $x$ <i>", "[50%] \\input{x}\n&"]
    flags = [f"--label={label}" for label in labels] + ["--out", str(tmp_path / "report"), "--json"]
    assert main(["compare", str(study / "a"), str(study / "b"), *flags]) == 0
    assert [each["label"] for each in json.loads(capsys.readouterr().out)["variants"]] == labels
    texts = {x: (tmp_path / f"report/table.{x}").read_text() for x in ("md", "csv", "tex")}
    assert r"| task | =a\|b\_ \$x\$ \<i\> | \[50%\] \\input\{x\} \& |" in texts["md"]
    assert r"{[}50\%{]} \textbackslash{}input\{x\} \& \\" in texts["tex"]
    rows = list(csv.DictReader(io.StringIO(texts["csv"])))
    assert {row["variant"] for row in rows} == {f"'{labels[0]}", labels[1]}
    assert [float(row["value"]) for row in rows[:3]] == [20, 1, 0.25]
    assert len(list((tmp_path / "report").glob("*.png"))) == 3


def test_curves_have_the_interval_of_the_mean_against_steps_or_seconds(study):
    for x, last in (("steps", 4), ("seconds", 8)):
        far = hookrl.compare(study).figure("curves", x).subfigs[0].axes[0]
        close(far.lines[0].get_xydata()[-1], [last, 20])
        close(far.collections[0].get_paths()[0].vertices[:, 1].max(), 147.062, atol=1e-3)


def legend(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def test_hooks_with_other_arguments_are_other_lines(write):
    folders = [write("all/a", 0, "task", [40, 40]), write("all/b", 1, "task", [15, 15])]
    figure = hookrl.plot(folders[0].parent, "eval_return_mean", baseline=30)
    assert [line.get_ydata()[-1] for line in figure.axes[0].lines] == [40, 15, 30]
    assert legend(figure)[1:] == [
        "simple_q + Shrink, factor=1: mean and range of 2 runs",
        "baseline: 30.0",
    ]


@pytest.mark.parametrize(
    ("key", "is_same"),
    [
        ("gamma", True),
        ("model.fcnet_activation", True),
        ("extensions.munchausen.alpha", True),
        ("model.fcnet_hiddens", False),
        ("lr_decay", False),
    ],
)
def test_a_run_from_before_a_key_has_the_value_that_it_would_load_with(tmp_path, key, is_same):
    policy = make({**EAGER, **AT_ONCE, "lr_decay": 0.3}, ["munchausen"], env=Weather())
    hookrl.train(policy, Weather, 4, out=tmp_path / "new", eval_every=0)
    file = shutil.copytree(tmp_path / "new", tmp_path / "old") / "run.json"
    run, (*path, name) = json.loads(file.read_text()), key.split(".")
    del functools.reduce(dict.get, path, run["config"])[name]
    run["config"]["seed"] = 1
    file.write_text(json.dumps(run))
    assert [x.runs for x in hookrl.compare(tmp_path).variants] == ([2] if is_same else [1, 1])


def test_a_seed_is_never_pooled_with_itself(write):
    folders = [write("a", 0, "task", [40, 40]), write("b", 0, "task", [15, 15])]
    lines = hookrl.plot([*folders, folders[0]], "eval_return_mean").axes[0].lines
    assert [line.get_ydata()[-1] for line in lines] == [40, 15]


def test_an_unfinished_seed_cuts_no_curve(write):
    write("a", 0, "task", [4, 12])
    figure = hookrl.plot(write("a", 0, "task", [100], steps=2), "eval_return_mean")
    assert [line.get_xydata()[-1].tolist() for line in figure.axes[0].lines] == [[4, 8], [2, 50]]
    assert legend(figure) == ["simple_q + Shrink: mean and range of 2 runs; 1 unfinished, dotted"]


def test_a_run_goes_on_with_other_arguments_only_on_request(templates, tmp_path):
    run = shutil.copytree(templates / "1", tmp_path / "run")
    with refused("Shrink had factor=1, and now has factor=0.*change_hooks"):
        hookrl.resume(run, 5, env=Weather, hooks=[Shrink(0.0)])
    with told("not as they were saved"):
        hookrl.load(run, [Shrink(0.0)])
    hookrl.resume(run, 5, env=Weather, hooks=[Shrink(0.0)], change_hooks=True)
    assert hookrl.resume(run, 6, env=Weather, hooks=[Shrink(0)]).policy.global_timestep == 6
