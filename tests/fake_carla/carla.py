"""Makes `import carla` give the real package with the fake's client, wherever this folder comes first."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

elsewhere = [folder for folder in sys.path if not Path(folder, "carla.py").exists()]
spec = PathFinder.find_spec("carla", elsewhere)
real = module_from_spec(spec)
sys.modules["carla"] = real
spec.loader.exec_module(real)
real.Client = __import__("fake_client").Client
