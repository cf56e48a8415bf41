"""A local Ray is kept on this machine through names that it doesn't promise."""

import inspect
import pkgutil

import pytest
import ray._private.node
import ray._private.services
import ray._private.worker

from hookrl import HookRLError
from hookrl.core.runners import pool


@pytest.mark.parametrize("name", pool._PRIVATE_SETTINGS)
def test_ray_has_each_name_and_uses_it(name):
    pkgutil.resolve_name(name)
    users = (ray._private.node, ray._private.services, ray._private.worker)
    source = "".join(map(inspect.getsource, users))
    assert f".{name.rpartition('.')[2]}" in source


def test_ray_is_not_started_if_a_name_has_gone(monkeypatch):
    started = []
    monkeypatch.delattr(ray._private.node.Node, "start_api_server")
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda *given, **keywords: started.append(given))
    with pytest.raises(HookRLError, match=r"This Ray has no .*start_api_server.*ray\.init"):
        pool.connect()
    assert not started
