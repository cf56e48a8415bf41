from typing import Any

import pytest

from hookrl import Config, HookRLError, ReplayConfig
from hookrl._cli.main import main
from hookrl.core.config.files import read_config_file

EXPECTED = ReplayConfig(
    lr=1e-3,
    normalize_rewards=True,
    replay_buffer_config={"capacity": 200_000},
    model={"fcnet_hiddens": [10, 8], "fcnet_activation": "tanh"},
)
TEXTS = {
    "yaml": """# café
lr: 1e-3   # a comment
normalize_rewards:\tTrue
grad_clip: ~
replay_buffer_config.capacity: 200_000
model:
  fcnet_hiddens: [010, 8]
  fcnet_activation: "Tanh"
""",
    "toml": """# café
lr = 1e-3 # a comment
normalize_rewards = true
replay_buffer_config.capacity = 200_000
[model]
fcnet_hiddens = [10, 8]
fcnet_activation = "tanh"
""",
    "json": """{ // café
\t"lr":1e-3, /* a
 comment */ "normalize_rewards": true, "grad_clip": null,
\t"replay_buffer_config.capacity": 2e5,
\t"model": {"fcnet_hiddens": [10, 8], "fcnet_activation": "tanh",},
}""",
}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("kind", TEXTS)
def test_files_as_people_save_them(kind, encoding, newline, tmp_path):
    path = tmp_path / f"config.{kind}"
    path.write_bytes(TEXTS[kind].replace("\n", newline).encode(encoding))
    assert ReplayConfig(read_config_file(path).values) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_short_file_keeps_its_accents_and_loses_its_no_break_spaces(encoding, tmp_path):
    (path := tmp_path / "a.yaml").write_bytes("name:\xa0été – x\n".encode(encoding))
    assert read_config_file(path).values == {"name": "été – x"}


def test_a_mappings_own_keys_win_over_merged_ones(tmp_path):
    (path := tmp_path / "a.yaml").write_text("a: &x {p: 1, q: 2}\nb: {q: 3, <<: *x}")
    assert read_config_file(path).values == {"a.p": "1", "a.q": "2", "b.p": "1", "b.q": "3"}


@pytest.mark.parametrize(
    ("name", "form"), [("a.yaml", "{}: {}"), ("a.toml", '"{}" = {}'), ("a.json", '{{"{}": {}}}')]
)
def test_a_dot_that_may_group_thousands_is_refused_in_a_whole_number(name, form, tmp_path):
    def read(key, text):
        (tmp_path / name).write_text(form.format(key, text))
        return ReplayConfig(read_config_file(tmp_path / name).values)

    for key, text in [
        ("replay_buffer_config.capacity", "50.000"),
        ("lr_schedule", "[[50.000, 1]]"),
    ]:
        with pytest.raises(HookRLError, match=rf"{key} is 50\.000, .* such as 50000"):
            read(key, text)
    assert read("train_batch_size", "50.0").train_batch_size == 50
    assert read("grad_clip", "50.000").grad_clip == 50


def test_a_key_without_a_type_gets_that_which_its_text_spells(tmp_path):
    class Loose(Config):
        extra: Any = None

    (path := tmp_path / "a.yaml").write_text("extra: {a: no, b: 'no', c: [1e-3, x]}")
    assert Loose(read_config_file(path).values).extra == {"a": False, "b": "no", "c": [0.001, "x"]}


LAUGHS = "a0: &a0 [1, 1]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12))
MERGES = "a0: &a0 {}\n" + "".join(
    f"a{i}: &a{i} {{<<: *a{i - 1}, k{i}: 1}}\n" for i in range(1, 500)
)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "lr: 1\ngamma: 1\nlr: 2", "a.yaml, line 3: the key lr is given twice"),
        ("a.yaml", "model.use_lstm: 1\nmodel:\n  use_lstm: 0", "line 3: the key model.use_lstm is"),
        ("a.json", '{"lr": 1,\n"lr": 2}', "a.json: the key lr is given twice"),
        ("a.toml", "lr = 1\nlr = 2\n", "a.toml, line 2: a key is given twice, in `lr = 2`"),
        ("a.toml", '"model.x" = 1\n[model]\nx = 2', "the key model.x is given twice"),
        ("a.yaml", "lr: [1\ngamma: 2", "a.yaml, line 2"),
        ("a.yaml", "- 1", "must hold keys"),
        ("a.yaml", "lr: !!python/object/apply:os.getpid []", "tag .* is not supported"),
        ("a.yaml", "#" * 1_000_001, "over 1 MB"),
        ("a.yaml", "a: " + "[" * 5000, "deeper than 32"),
        ("a.json", '{"a":' * 40 + "1" + "}" * 40, "deeper than 32"),
        ("a.toml", "a = " + "[" * 5000, "deeper than 32"),
        ("a.toml", "a = " + "[" * 40 + "]" * 40, "deeper than 32"),
        ("a.toml", "a." * 200_000 + "a = 1", "deeper than 32"),
        ("a.yaml", "a: &a [*a]", "recursive"),
        ("a.yaml", LAUGHS, "aliases expanded"),
        ("a.yaml", MERGES, "over 100,000 values"),
        ("a.json", '{\n"noisy": True}', 'line 2: .* in `"noisy": True}`. JSON has true'),
        ("a.toml", "lr = 1\nnoisy = True", "line 2: .* in `noisy = True`. TOML has true"),
        ("a.json", "[1]", "must hold keys"),
        ("a.yaml", "model:\n  a: 1\n\tb: 2", "line 3: .* indented with tabs"),
        ("a.yaml", "```yaml\nlr: 1\n```", "code fence"),
        ("a.yaml", "l\0r\0:\0 \x001\0", "Save it as UTF-8"),
        ("a.ini", "", "must end in .yaml"),
    ],
    ids=lambda value: value[:24],
)
def test_refusals(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(HookRLError, match=message):
        read_config_file(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\ngamma: 2", "c.yaml, line 2: gamma must be at most 1"),
        ("model:\n\n  fcnet_hiddens: wide", "c.yaml, line 3: model.fcnet_hiddens must be a list"),
        ("learning_rate: 1", "c.yaml, line 1: There is no config key learning_rate. In place of"),
    ],
)
def test_a_wrong_value_is_reported_with_its_file_key_and_line(text, message, tmp_path, capsys):
    (tmp_path / "c.yaml").write_text(text)
    assert main(["train", "dqn", "CartPole-v1", "--config", str(tmp_path / "c.yaml")]) == 2
    assert message in capsys.readouterr().err
