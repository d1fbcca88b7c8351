"""CARLA's bird's-eye view of a large town, on the real client's map and the tests' fake world."""

import importlib
import sys
import threading
import time
from typing import Any

import numpy as np
import psutil

from benchmarks.bench import Bench
from bootstrap import ROOT

TRACKS_A_SIDE = 40  # 10 km a side, with 786 km of road
FRAMES = 2000
FRAMES_A_TRACK = 100
TRAFFIC = {"n_vehicles": 20, "n_walkers": 50}


def birdview(bench: Bench) -> None:
    """Prints what it takes to prepare the town, and to draw the example's view while the hero drives."""
    import carla

    from harness.envs.simulators.carla import scene
    from harness.envs.simulators.carla.birdview import Birdviews
    from harness.envs.simulators.carla.core import Core

    sys.path.append(str(ROOT / "tests/fake_carla"))
    fake: Any = importlib.import_module("fake_client")
    carla.Client = fake.Client
    server = importlib.import_module("server").Server(port=0)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    core = Core(timestep_s=0.05, timeout_s=30, has_map_assets=True)
    core.start(f"127.0.0.1:{server.server_address[1]}", scene.read({"background_activity": TRAFFIC}, 0.05))
    core.reset(np.random.default_rng(0))
    town = carla.Map("large", fake.fake_town.opendrive(TRACKS_A_SIDE))

    process = psutil.Process()
    before_bytes = process.memory_info().rss
    began = time.process_time()
    views = Birdviews(core.world, town, {"view": scene.View(size=300, radius_m=15)})
    preparing_s = time.process_time() - began
    drawing_s = 0.0
    for frame in range(FRAMES):
        track, metres = divmod(frame, FRAMES_A_TRACK)
        core.hero.set_transform(town.get_waypoint_xodr(1 + 2 * track, -1, 2.0 * metres).transform)
        snapshot = core.world._new_snapshot()
        began = time.process_time()
        views.draw(snapshot, core.hero.id)
        drawing_s += time.process_time() - began
    grown_mib = (process.memory_info().rss - before_bytes) / 2**20
    server.shutdown()
    print(f"{preparing_s:.1f} s to prepare, {1000 * drawing_s / FRAMES:.2f} ms a frame, {grown_mib:.0f} MiB")
