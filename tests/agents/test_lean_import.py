"""Our agents load less than `import ray.rllib` does, and whoever uses the rest finds it as usual."""

import inspect
import json
import os
import subprocess
import sys

from bootstrap import ROOT
from tests.inprocess import Trainer

TRAIN = """
import json, pathlib, sys
from tests.inprocess import Trainer
soon = ["agent.learning_starts=20", "agent.batch_size=4"]
for name, rest in {
    "dqn": ["env=carla_stub", *soon], "ppo": ["env=cartpole", "agent.rollout_steps=20", "agent.batch_size=4"],
    "sac": ["env=pendulum", *soon], "td3": ["env=pendulum", *soon],
}.items():
    Trainer(pathlib.Path(name).resolve(), f"agent={name}", "train.steps=24", *rest).train()
print(json.dumps(sorted(sys.modules)))
"""
DRAW = """
import json, pathlib, random
from tests.inprocess import Trainer
drawn = []
for name in ("importing", "imported"):
    Trainer(pathlib.Path(name).resolve(), "agent=dqn", "env=cartpole")
    drawn.append(random.random())
print(json.dumps(drawn))
"""
# Each of these goes through a name that was a stand-in.
USE = """
import json, os, sys
{first}
import ray.rllib.algorithms, ray.train, ray.tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.learner import compute_returns_to_go
from ray.rllib.offline import feature_importance
from ray.rllib.utils import minibatch_utils

used = [compute_returns_to_go.scipy.signal.lfilter([1], [1, -0.5], [1, 1]).tolist()]
used.append(isinstance(1, minibatch_utils.DataIterator))
module = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
learner = module.build_learner(env=__import__("gymnasium").make("CartPole-v1"))
saved = learner.save_to_path(os.path.abspath("saved"))
used.append(ray.train.Checkpoint.from_directory(saved).filesystem.type_name)
used.append(feature_importance.pd.DataFrame({{"a": [1]}}).shape)
used.append(issubclass(ray.data.Dataset, feature_importance.Dataset))
import ray.train.v2._internal.execution.worker_group
ours = [name for name in sys.modules if name.startswith(("ray.rllib", "ray.tune", "ray.train", "ray.air"))]
kinds = {{
    f"{{name}}.{{key}}": type(value).__name__
    for name in ours for key, value in vars(sys.modules[name]).items()
    if key not in ("jax", "__warningregistry__")
}}
print(json.dumps([used, kinds]))
"""


def output(source, folder):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "RLLIB_TEST_NO_JAX_IMPORT": "1"}
    done = subprocess.run([sys.executable, "-c", source], cwd=folder, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout.splitlines()[-1])


def test_the_four_agents_train_without_the_large_packages(tmp_path):
    loaded = set(output(TRAIN, tmp_path))
    assert "ray.rllib" in loaded
    assert not loaded & {"ray.data", "pandas", "pyarrow", "scipy", "torch._dynamo"}


def test_a_run_draws_the_same_whether_or_not_it_is_the_one_that_imports_rllib(tmp_path):
    importing, imported = output(DRAW, tmp_path)
    assert importing == imported


def test_ray_is_the_same_whether_an_agent_is_imported_before_it_or_after(tmp_path):
    agent = "from harness.agents import Dqn"
    used_before, kinds_before = output(USE.format(first=agent), tmp_path)
    used_after, kinds_after = output(USE.format(first=f"import ray.rllib\n{agent}"), tmp_path)
    assert used_before == [[1, 1.5], False, "local", [1, 1], True]
    assert used_after == used_before
    assert kinds_after == kinds_before


def test_an_agent_is_made_with_no_search_through_all_modules(tmp_path, monkeypatch):
    Trainer(tmp_path / "importing", "agent=dqn", "env=cartpole")
    monkeypatch.delattr(inspect, "stack")
    learner = Trainer(tmp_path / "run", "agent=dqn", "env=cartpole").parts.agent.loss.learner
    (first, *_) = learner._learner_connector.connectors
    assert first._ctor_kwargs["as_learner_connector"]
