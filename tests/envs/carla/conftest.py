import importlib
import threading

import pytest


@pytest.fixture
def address(monkeypatch):
    """Starts the fake server, and gives the real package the fake's client."""
    support = importlib.import_module("tests.envs.carla.support")
    monkeypatch.setattr(support.carla, "Client", support.fake_client.Client)
    with support.Server(port=0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


@pytest.fixture
def served(address):
    """Gives the overrides for an env on the fake server."""
    return ["env=carla", f"env.server.address={address}"]


@pytest.fixture
def make(address):
    """Makes envs on the fake server, by default with the experiment `Watcher`."""
    from harness.envs.simulators.carla.env import Carla
    from tests.envs.carla.support import Watcher

    envs = []

    def new_env(**kwargs):
        envs.append(Carla(**{"address": address, "experiment": Watcher} | kwargs))
        return envs[-1]

    yield new_env
    for env in envs:
        env.close()
