"""Logs a run's config and metrics to MLflow, or to Weights & Biases."""

import importlib
import math
import re
import time
import uuid
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from hookrl import Config, Extension, HookRLError, Policy, hookimpl, option

_ID_LENGTH = 32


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

    def start(self, library: Any, run_id: str | None, config: dict[str, Any]) -> str:
        """Open the run of that id, or else a new one. Returns its id, of 32 characters."""
        raise NotImplementedError

    def log(self, metrics: dict[str, float], timestep: int) -> None:
        raise NotImplementedError

    def closer(self) -> Callable[[bool], None]:
        """A function that ends the open run, as finished or else as failed."""
        raise NotImplementedError

    @hookimpl
    def setup(self, policy: Policy) -> None:
        self.saved_id = policy.track(self.name, tf.Variable(np.zeros(_ID_LENGTH, np.int64), False))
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
        known = bytes(self.saved_id.numpy().tolist()).strip(b"\0").decode()
        config = {"algorithm": policy.algorithm.__name__, **flattened(policy.config.to_dict())}
        self.saved_id.assign(list(self.start(library, known or None, config).encode()))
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
    experiment: str = option("hookrl", "The experiment, which is made if it is new.")
    run_name: str | None = option(None, "The run's name. None: MLflow makes one up.")


class MLflow(Tracker):
    """Logs the config and each report's metrics to MLflow."""

    name = package = "mlflow"
    Config = MLflowConfig

    def start(self, library: Any, run_id: str | None, config: dict[str, Any]) -> str:
        self.entities = library.entities
        self.client = client = library.MlflowClient(self.config.tracking_uri)
        params = {self.allowed(key): str(value) for key, value in config.items()}
        run = self.reopened(library, run_id)
        if run is None:
            experiment = client.get_experiment_by_name(self.config.experiment)
            place = experiment.experiment_id if experiment else None
            place = place or client.create_experiment(self.config.experiment)
            run = client.create_run(place, run_name=self.config.run_name)
        self.run_id, known = str(run.info.run_id), run.data.params
        # A parameter cannot change in MLflow, so a key that has been changed becomes a tag.
        new = [self.entities.Param(key, x) for key, x in params.items() if key not in known]
        tags = [self.entities.RunTag(key, x) for key, x in params.items() if known.get(key, x) != x]
        client.log_batch(self.run_id, params=new, tags=tags)
        return self.run_id

    def reopened(self, library: Any, run_id: str | None) -> Any:
        """`None` also if the policy has come from another store."""
        if run_id is None:
            return None
        try:
            self.client.update_run(run_id, "RUNNING")
        except library.exceptions.MlflowException as error:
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
        run_id = run_id or uuid.uuid4().hex
        self.run = library.init(
            id=run_id,
            project=self.config.project,
            name=self.config.run_name,
            config=config,
            resume="allow",
            allow_val_change=True,
            reinit="create_new",
        )
        # Its own step may never go back, as the timestep does when a killed run is resumed.
        self.run.define_metric("*", step_metric="timestep")
        return run_id

    def log(self, metrics: dict[str, float], timestep: int) -> None:
        self.run.log({**metrics, "timestep": timestep})

    def closer(self) -> Callable[[bool], None]:
        run = self.run
        return lambda finished: run.finish(exit_code=0 if finished else 1)
