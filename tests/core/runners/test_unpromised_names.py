"""A local Ray is kept on this machine through names that it doesn't promise."""

import inspect
import pkgutil

import pytest
import ray._private.node
import ray._private.services
import ray._private.worker

from hookrl.core.runners import cluster
from support import told


@pytest.mark.parametrize("name", cluster._PRIVATE_SETTINGS)
def test_ray_has_each_name_and_uses_it(name):
    pkgutil.resolve_name(name)
    users = (ray._private.node, ray._private.services, ray._private.worker)
    source = "".join(map(inspect.getsource, users))
    assert f".{name.rpartition('.')[2]}" in source


def test_a_name_that_has_gone_is_told(monkeypatch):
    monkeypatch.delattr(ray._private.node.Node, "start_api_server")
    with told("This Ray has no .*start_api_server"), cluster._kept_on_this_machine():
        pass
