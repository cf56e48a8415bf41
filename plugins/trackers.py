"""Logs a run's config and metrics to MLflow, or to Weights & Biases."""

import contextlib
import importlib
import math
import os
import re
import sys
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import filelock
import numpy as np
import tensorflow as tf

from hookrl import Config, Extension, HookRLError, Policy, hookimpl, option, without_secrets

# A run's id is kept as the bytes of this many whole numbers, among which zeros don't count.
_ID_WORDS, _WORD = 32, np.dtype("<i8")


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


class Tracker(Extension):
    """A policy has one run there, whose id is saved with it, so that `resume` goes on in that."""

    package: ClassVar[str]
    sends_data = True

    def start(self, library: Any, run_id: str | None, config: dict[str, Any]) -> str:
        """Open the run of that id, or else a new one. Returns its id."""
        raise NotImplementedError

    def log(self, metrics: dict[str, float], timestep: int) -> None:
        raise NotImplementedError

    def closer(self) -> Callable[[bool], None]:
        """A function that ends the open run, as finished or else as failed."""
        raise NotImplementedError

    @hookimpl
    def setup(self, policy: Policy) -> None:
        self.saved_id = policy.track(self.name, tf.Variable(np.zeros(_ID_WORDS, np.int64), False))
        self.on_failure: Any = None

    @hookimpl
    def on_train_start(self, policy: Policy) -> None:
        try:
            library = importlib.import_module(self.package)
        except ImportError as error:
            raise HookRLError(
                f"The hook {self.name} needs {self.package} ({error}). Install it with: "
                f"pip install 'hookrl[{self.name}]'"
            ) from error
        if self.on_failure is not None:
            self.on_failure()
        known = self.saved_id.numpy().astype(_WORD).tobytes().replace(b"\0", b"").decode()
        config = {"algorithm": policy.algorithm.__name__, **flattened(policy.config.to_dict())}
        run_id = self.start(library, known or None, without_secrets(config)).encode()
        self.saved_id.assign(np.frombuffer(run_id.ljust(_ID_WORDS * _WORD.itemsize, b"\0"), _WORD))
        # No hook is called after an error, so the run is then ended with the policy, or at exit.
        self.on_failure = weakref.finalize(policy, self.closer(), False)

    @hookimpl(wrapper=True)
    def on_train_result(self, result: dict[str, Any]) -> Any:
        yield  # The other hooks may add metrics.
        numbers = {}
        for name, value in result.items():
            array = np.asarray(value if not isinstance(value, list | tuple) else None)
            if array.size == 1 and array.dtype.kind in "biuf" and math.isfinite(array.item()):
                numbers[str(name)] = float(array.item())
        self.log(numbers, int(numbers.pop("timestep")))

    @hookimpl
    def on_train_end(self) -> None:
        self.on_failure.detach()
        self.closer()(True)


class MLflowConfig(Config):
    """The config of `mlflow`."""

    tracking_uri: str | None = option(None, "The store or server. None: MLflow's own setting.")
    experiment: str | None = option(
        None, "The experiment, which is made if it is new. None: MLflow's own setting, or hookrl."
    )
    run_name: str | None = option(None, "The run's name. None: MLflow makes one up.")


class MLflow(Tracker):
    """Logs the config and each report's metrics to MLflow."""

    name = package = "mlflow"
    Config = MLflowConfig

    def start(self, library: Any, run_id: str | None, config: dict[str, Any]) -> str:
        self.library, self.entities = library, library.entities
        params = {self.allowed(key): str(value) for key, value in config.items()}
        with self.discreet(), self.store_lock():
            self.client = library.MlflowClient(self.config.tracking_uri)
            # MLflow too gives this variable's run to the first that starts, and to no other.
            if named := os.environ.pop("MLFLOW_RUN_ID", None):
                run_id = self.client.get_run(named).info.run_id
            run = self.reopened(run_id) or self.client.create_run(
                self.experiment_id(), run_name=self.config.run_name
            )
            self.run_id, known = str(run.info.run_id), run.data.params
            # A parameter cannot change in MLflow, so a key that has been changed becomes a tag.
            new = [self.entities.Param(key, x) for key, x in params.items() if key not in known]
            tags = [self.entities.RunTag(k, x) for k, x in params.items() if known.get(k, x) != x]
            self.client.log_batch(self.run_id, params=new, tags=tags)
        return self.run_id

    @contextlib.contextmanager
    def discreet(self) -> Iterator[None]:
        """MLflow's errors may repeat the store's address, password and all."""
        try:
            yield
        except self.library.exceptions.MlflowException as error:
            raise HookRLError(f"MLflow failed: {without_secrets(str(error))}") from None

    def store_lock(self) -> filelock.BaseFileLock:
        """Two processes that set up a new store at once would leave it broken for good."""
        # Its last part is the same for all spellings of an address, and has no password.
        store = re.split(r"[/@]", self.config.tracking_uri or self.library.get_tracking_uri())[-1]
        name = zlib.crc32(f"{Path.home()} {store.partition('?')[0]}".encode())
        return filelock.FileLock(Path(tempfile.gettempdir(), f"hookrl-mlflow-{name:08x}.lock"))

    def experiment_id(self) -> str:
        name, number = self.config.experiment, None
        if name is None:
            name, number = map(os.getenv, ("MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"))
        if number and not name:
            return str(self.client.get_experiment(number).experiment_id)
        name = name or "hookrl"
        found = self.client.get_experiment_by_name(name)
        if found and number not in (None, "", found.experiment_id):
            raise HookRLError(
                f"MLFLOW_EXPERIMENT_ID is {number}, and MLFLOW_EXPERIMENT_NAME names the "
                f"experiment {found.experiment_id}. Unset one of them."
            )
        return str(found.experiment_id if found else self.client.create_experiment(name))

    def reopened(self, run_id: str | None) -> Any:
        """`None` also if the policy has come from another store."""
        if run_id is None:
            return None
        try:
            self.client.update_run(run_id, "RUNNING")
        except self.library.exceptions.MlflowException as error:
            if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                return None
            raise
        return self.client.get_run(run_id)

    def allowed(self, name: str) -> str:
        """MLflow refuses a name with other characters, or one that looks like a relative path."""
        return re.sub(r"[^\w\-. /]|^[/.]|/$|(?<=/)[/.]", "_", name)

    def log(self, metrics: dict[str, float], timestep: int) -> None:
        now = int(1000 * time.time())
        rows = [self.entities.Metric(self.allowed(n), x, now, timestep) for n, x in metrics.items()]
        with self.discreet():
            self.client.log_batch(self.run_id, metrics=rows)

    def closer(self) -> Callable[[bool], None]:
        client, run_id = self.client, self.run_id
        return lambda finished: client.set_terminated(run_id, "FINISHED" if finished else "FAILED")


class WandBConfig(Config):
    """The config of `wandb`."""

    project: str | None = option(None, "The project. None: the library's own setting.")
    run_name: str | None = option(None, "The run's name. None: the library makes one up.")


class WandB(Tracker):
    """Logs the config and each report's metrics to Weights & Biases."""

    name = package = "wandb"
    Config = WandBConfig

    def start(self, library: Any, run_id: str | None, config: dict[str, Any]) -> str:
        wanted = os.getenv("WANDB_RUN_ID") or run_id
        # The library would record the command line, with any secrets on it.
        with mock.patch.object(sys, "argv", sys.argv[:1]):
            self.run = library.init(
                id=wanted,
                project=self.config.project,
                name=self.config.run_name,
                config=config,
                resume="allow" if run_id else os.getenv("WANDB_RESUME", "allow"),
                allow_val_change=True,
                reinit="create_new",
            )
        # Its own step may never go back, as the timestep does when a killed run is resumed.
        self.run.define_metric("*", step_metric="timestep")
        return str(self.run.id)

    def log(self, metrics: dict[str, float], timestep: int) -> None:
        self.run.log({**metrics, "timestep": timestep})

    def closer(self) -> Callable[[bool], None]:
        run = self.run
        return lambda finished: run.finish(exit_code=0 if finished else 1)
