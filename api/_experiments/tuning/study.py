"""An Optuna study in a folder, which goes on after any interruption."""

import contextlib
import json
import re
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hookrl._cli.common import OPTIONAL_DATA_FLAGS
from hookrl.core.base.errors import CheckpointError, import_extra
from hookrl.core.base.redacting import HIDDEN, without_secrets
from hookrl.core.config.options import dotted
from hookrl.core.storage.archive import refuse_newer, writing
from hookrl.core.storage.run_layout import LOCK, RUN_FILE, read_run, refuse_used

STUDY_FILE, _NAME = "study.db", "hookrl"
FORMAT_VERSION = 1
# Each trial is evaluated this many times, and may be pruned from the second on.
STAGES = 5
_RANDOM_TRIALS = 5
_INTERRUPTED, _NO_SECRETS = "interrupted", "names_have_no_secrets"
_KEYS = "keys"


def import_optuna() -> Any:
    optuna = import_extra("optuna", "tune", "hookrl tune")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna


def _storage(folder: Path) -> str:
    from sqlalchemy import URL

    return str(URL.create("sqlite", database=str((folder / STUDY_FILE).absolute())))


def make_folder(folder: Path) -> None:
    if not (folder / STUDY_FILE).is_file():
        refuse_used(folder)
    elif not _is_own(folder):
        raise CheckpointError(
            f"{folder} holds a {STUDY_FILE} that hookrl tune did not make. Choose another folder."
        )
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)


def _is_own(folder: Path) -> bool:
    """Without Optuna, which would add its tables to any database that it opens."""
    try:
        with contextlib.closing(sqlite3.connect(folder / STUDY_FILE)) as database:

            def column(query: str) -> set[str]:
                return {row[0] for row in database.execute(query)}

            tables = column("SELECT name FROM sqlite_master WHERE type = 'table'")
            studies = column("SELECT study_name FROM studies") if "studies" in tables else set()
            if _NAME in studies and "settings" in column("SELECT key FROM study_user_attributes"):
                return True
            has_trials = "trials" in tables and column("SELECT number FROM trials")
    except sqlite3.Error as error:
        raise CheckpointError(f"{folder / STUDY_FILE} cannot be opened: {error}.") from error
    # A kill may have come before the study had its settings.
    is_alone = all(path.name.startswith((STUDY_FILE, LOCK)) for path in folder.iterdir())
    is_optunas = not tables or "studies" in tables
    return is_alone and is_optunas and studies <= {_NAME} and not has_trials


def open_study(folder: Path, settings: dict[str, Any], minimizes: bool) -> Any:
    """A new one, or the one with the same settings. The caller must hold the folder's lock."""
    optuna, settings = import_optuna(), json.loads(json.dumps(without_secrets(settings)))
    from sqlalchemy.exc import DatabaseError

    try:
        study = optuna.create_study(
            storage=_storage(folder),
            study_name=_NAME,
            direction="minimize" if minimizes else "maximize",
            load_if_exists=True,
        )
    except DatabaseError as error:
        raise CheckpointError(f"{folder / STUDY_FILE} cannot be opened: {error.orig}.") from error
    refuse_newer(folder, study.user_attrs.get("format_version", 0), FORMAT_VERSION)
    saved = without_secrets(study.user_attrs.get("settings", settings))
    for name in ("env", "eval_env") if _NO_SECRETS not in study.user_attrs else ():
        if _differ_by_secrets(saved.get(name) or "", settings.get(name) or ""):
            saved[name] = settings.get(name)
    if "no_preset" not in saved:  # A preset may come and go with releases, and that flag may not.
        saved["no_preset"] = settings.get("no_preset") and not saved.get("preset")
    optional = dict.fromkeys(["final_episodes", "eval_max_episode_steps", *OPTIONAL_DATA_FLAGS])
    for name, value in (optional | settings).items():
        if saved.get(name) != value:
            raise CheckpointError(
                f"The study in {folder} has {name} {saved.get(name)}, and this command has "
                f"{value}. Their trials cannot be compared, so choose another folder."
            )
    study.set_user_attr("format_version", FORMAT_VERSION)
    study.set_user_attr("settings", settings)
    study.set_user_attr(_NO_SECRETS, True)
    return study


def drifted_keys(
    study: Any, folder: Path, keys: dict[str, Any], former: Any
) -> dict[str, Any] | None:
    """The keys that the study's trials have had, where today's defaults or presets give others.

    `keys` are all that this command gives a trial, and `former` is as from `former_values`. The
    result is `None` if nothing records them.
    """
    keys = json.loads(json.dumps(without_secrets(keys)))
    if _KEYS not in study.user_attrs:
        earlier = _keys_of_winner(folder, former) if trials_in(study, "COMPLETE") else keys
        if earlier is None:
            return None
        study.set_user_attr(_KEYS, earlier)
    had = study.user_attrs[_KEYS]
    return {key: had[key] for key in keys if had.get(key, keys[key]) != keys[key]}


def trial_keys(configs: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """From each policy's config by its name, which is empty outside a team."""
    return {
        key: value
        for name, config in configs.items()
        for key, value in dotted(config, f"{name}." if name else "").items()
        if key.rpartition(".")[2] != "seed"
    }


def _keys_of_winner(folder: Path, former: Any) -> dict[str, Any] | None:
    """For a study from before its keys were kept."""
    for path in sorted(folder.glob(f"trial-*/seed-*/{RUN_FILE}")):
        run = read_run(path.parent)
        policies = run.get("policies", {"": run})
        return trial_keys({name: former | each["config"] for name, each in policies.items()})
    return None


def _differ_by_secrets(stored: str, name: str) -> bool:
    """A stored study's name for an environment may spell out secrets, which `name` leaves out."""
    one, other = (
        [word for word in re.findall(r"[^(), ]+", each) if HIDDEN not in word]
        for each in (stored, name)
    )
    return one == other


def join_trial(folder: Path, number: int, seed: int) -> Any:
    """One that is running. Its number seeds its sampler, so an interruption changes nothing."""
    optuna = import_optuna()
    storage = optuna.storages.RDBStorage(_storage(folder))
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=_RANDOM_TRIALS, seed=(seed * 100_003 + number) % 2**32
    )
    pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=2)
    study = optuna.load_study(study_name=_NAME, storage=storage, sampler=sampler, pruner=pruner)
    study.get_trials(deepcopy=False)  # Optuna writes only to a trial that it has read.
    study_id = storage.get_study_id_from_name(_NAME)
    return optuna.Trial(study, storage.get_trial_id_from_study_id_trial_number(study_id, number))


def trials_in(study: Any, *states: str) -> list[Any]:
    return [trial for trial in study.trials if trial.state.name in states]


def count_finished(study: Any) -> int:
    """A stored study may list trials that failed only as they were interrupted, and run anew."""
    interrupted = study.user_attrs.get(_INTERRUPTED, [])
    ended = trials_in(study, "COMPLETE", "PRUNED", "FAIL")
    return sum(trial.number not in interrupted for trial in ended)
