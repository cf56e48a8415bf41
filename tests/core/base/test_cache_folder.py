"""The cache folder and XLA's flags."""

import os

import pytest

from hookrl.core.base import cache_folder, startup
from hookrl.core.base.cache_folder import read_entry, write_entry


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOOKRL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_comes_back_from_a_folder_that_only_its_owner_can_open(folder):
    write_entry("key", {"a": b"one", "b": b"two"})
    assert (read_entry("key"), read_entry("other")) == ({"a": b"one", "b": b"two"}, {})
    assert os.name == "nt" or folder.stat().st_mode & 0o777 == 0o700


def test_damage_to_any_byte_never_gives_other_content(folder):
    write_entry("key", {"a": b"machine code" * 9})
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    for place in range(len(whole)):
        flipped = whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :]
        for damaged in (flipped, whole[:place]):
            path.write_bytes(damaged)
            assert read_entry("key") in ({}, {"a": b"machine code" * 9})


def test_a_folder_that_cannot_be_made_is_passed_over(folder):
    folder.write_text("a file")
    write_entry("key", {"a": b"one"})
    assert (read_entry("key"), folder.read_text()) == ({}, "a file")


def test_the_entries_that_were_used_last_stay_and_so_do_other_files(folder, monkeypatch):
    monkeypatch.setattr(cache_folder, "MOST_BYTES", 2500)
    for age, key in enumerate(["read", "unread"]):
        write_entry(key, {"a": os.urandom(1000)})
        os.utime(next(folder.glob(f"{key}.*")), (age, age))
    (folder / "mine.txt").write_bytes(bytes(5000))
    read_entry("read")
    write_entry("new", {"a": os.urandom(1000)})
    assert sorted(path.stem for path in folder.iterdir()) == ["mine", "new", "read"]


@pytest.mark.parametrize("word", ["off", "OFF", "0"])
def test_the_switch_turns_it_off(word, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOOKRL_CACHE", word)
    write_entry("key", {"a": b"one"})
    assert (read_entry("key"), list(tmp_path.iterdir())) == ({}, [])


@pytest.mark.parametrize(
    ("own", "is_added_to"),
    [
        ("", True),
        ("--xla_dump_to=x", True),
        ("--xla_cpu_prefer_vector_width=128", False),
        ("f", False),
    ],
)
def test_flags_join_the_users_own_and_are_taken_back(own, is_added_to, monkeypatch):
    monkeypatch.setattr(os, "environ", {"XLA_FLAGS": own, "HOOKRL_CACHE": "off"})
    monkeypatch.setattr(startup, "_added", {})
    startup.offer_flags()
    assert os.environ["XLA_FLAGS"].endswith(own) and "TF_XLA_FLAGS" not in os.environ
    assert ("vector_width=512" in os.environ["XLA_FLAGS"]) == is_added_to
    startup.withdraw_flags()
    assert os.environ.get("XLA_FLAGS", "") == own
