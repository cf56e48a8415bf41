"""Values as they are typed in flags."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import hookrl
from hookrl._cli.common import parse_setting, parse_settings
from hookrl._cli.environments import parse_keywords
from hookrl._experiments.tuning import space
from hookrl.core.base.user_code import Call
from hookrl.core.config.files import read_config_file


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((word, False) for word in ("FALSE", "false", "False", "no", "Off")),
        *((word, True) for word in ("TRUE", "yes", "ON")),
        *((word, None) for word in ("None", "null", "NULL")),
        *((word, word) for word in ("none", "4x4", "007", "a,b", "", "{name}", "[INFO] a", "1-2")),
        ('"no"', "no"),
        ("9.810", 9.81),
        ("100_000", 100_000),
        ("3,4", [3, 4]),
        ("[a-b, NO, 'no', 1.250]", ["a-b", False, "no", 1.25]),
        ("[4x4,8x8,2]", ["4x4", "8x8", 2]),
        ("{size:3, wind: off}", {"size": 3, "wind": False}),
    ],
)
def test_a_keyword_gets_the_type_that_it_spells(text, value):
    assert repr(parse_keywords([f"key={text}"])) == repr({"key": value})


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.recursive(_SCALARS, lambda x: st.lists(x) | st.dictionaries(st.text(), x), max_leaves=5))
def test_json_means_what_it_says(value):
    assert parse_keywords([f"key={json.dumps(value)}"]) == {"key": value}


def test_a_wrappers_arguments_may_be_truth_words_but_no_other_names():
    call = Call.parse("a:B(no, (1, 2), flag=TRUE, mode='no', limit=null)")
    assert call == ("a:B", (False, (1, 2)), {"flag": True, "mode": "no", "limit": None})
    with pytest.raises(hookrl.HookRLError, match="plain Python values"):
        Call.parse("a:B(dtype=float)")


def test_a_package_that_a_wrapper_lacks_is_named(tmp_path):
    (tmp_path / "needy.py").write_text("def wrap(env): raise OSError('get cv2') from ImportError()")
    with pytest.raises(hookrl.HookRLError, match="wrap: get cv2"):
        Call.parse(f"{tmp_path}/needy.py:wrap")(None)


class Named(hookrl.ReplayConfig):
    country: str = "SE"


def test_a_config_key_is_read_by_its_own_type():
    flags = parse_settings(["country=NO", "normalize_actions=NO"], parse=parse_setting)
    assert (Named(flags).country, Named(flags).normalize_actions) == ("NO", False)
    with pytest.raises(hookrl.HookRLError, match="may group thousands"):
        Named(train_batch_size=parse_setting("1.000"))


def test_bare_text_stays_bare_in_a_file_that_is_written(tmp_path):
    (path := tmp_path / "a.yaml").write_text(yaml.safe_dump({"a": parse_setting("[no, 'no']")}))
    assert [type(x) is str for x in read_config_file(path).values["a"]] == [False, True]


def test_choices_need_no_quotes():
    def resolve(*flags):
        return space.resolve({}, parse_settings(flags, parse=parse_setting), Named())

    assert resolve(
        "model.fcnet_activation=[relu,tanh]", "normalize_actions=[no,YES]", "country=[NO,SE]"
    ) == {
        "model.fcnet_activation": ["relu", "tanh"],
        "normalize_actions": [False, True],
        "country": ["NO", "SE"],
    }
    for choices in ("[1.000,2.000]", "1.000..2.000"):
        with pytest.raises(hookrl.HookRLError, match="may group thousands"):
            resolve(f"train_batch_size={choices}")
