"""Overrides as a dict, and classes from the calling file or notebook."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.config.compose import Sources, compose
from harness.config.mappings import typed
from harness.config.multirun import multirun
from harness.errors import Refused
from tests.support import ENVS

TEXT = st.lists(st.sampled_from([*"a1 ,'\"\\${}[]=:\né", "${", "null", "1e3"]), max_size=6).map("".join)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-9, 10**9)
    | st.floats(allow_nan=False, allow_infinity=False)
    | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b_1"]), inner),
    max_leaves=5,
)
CELLS = [
    "import gymnasium, numpy as np\nimport os.path\nfrom harness import api",
    "from lengths import LENGTH\nimport lengths",
    "PAY = np.float32([0, 2])\nclass Walk: 'replaced by a later cell'",
    """
def observe(place):
    return np.float32([place + len(os.path.sep) * lengths.ZERO])

class Base(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 9, (1,)), gymnasium.spaces.Discrete(2)

class Walk(Base):
    def reset(self, *, seed=None, options=None):
        self.place = 0
        return observe(0), {}

    def step(self, action):
        self.place += 1
        return observe(self.place), PAY[1], self.place == LENGTH, False, {}
""",
    """
run = api.train({"env": Walk, "agent": "ppo", "runtime": "local", "train": {"steps": 20}})
print("result", run.state, run.record.recent_return, run.message)
""",
]


@given(VALUES)
@settings(max_examples=60)
def test_any_value_arrives_as_it_was_given(value):
    assert repr(compose(typed({"env": "cartpole", "env.kwargs.it": value})).env.kwargs["it"]) == repr(value)


def test_in_a_sweep_a_list_is_the_values_to_try_unless_the_setting_is_a_list():
    given = {"agent": ["dqn", "ppo"], "seed": range(2), "agent.hidden": [8, 8], "env.kwargs.word": "a,${b}\\"}
    jobs = []
    multirun(typed(given, sweep=True), Sources(), lambda found: jobs.extend(map(compose, found)) or found)
    assert [(job.agent.name, job.seed) for job in jobs] == [("dqn", 0), ("dqn", 1), ("ppo", 0), ("ppo", 1)]
    assert {(*job.agent.hidden, job.env.kwargs["word"]) for job in jobs} == {(8, 8, "a,${b}\\")}


def test_classes_from_the_users_own_modules_bring_their_folder(monkeypatch):
    monkeypatch.syspath_prepend(ENVS)
    for name in ("own_agents", "shapes"):  # A loaded policy may have left its run's copy.
        monkeypatch.delitem(sys.modules, name, raising=False)
    import own_agents
    import shapes

    config = compose(
        typed({"env": shapes.Sign, "agent": own_agents.Reinforce, "callbacks": [own_agents.Counting]})
    )
    assert config.env.id == "shapes:Sign"
    assert config.agent.target == "own_agents:Reinforce"
    assert config.env.code == str(ENVS)
    assert config.callbacks == [{"_target_": "own_agents:Counting"}]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"env": lambda: 0}, "Define it at the top level"),
        ({"env.kwargs.it": object()}, "which a config cannot hold"),
    ],
)
def test_what_no_other_process_could_have_is_refused(given, message):
    with pytest.raises(Refused, match=message):
        typed(given)


def call(how, cells, folder):
    (folder / "lengths.py").write_text("LENGTH, ZERO = 5, 0")
    (folder / "caller.py").write_text("\n".join(cells))
    notebook = "import IPython\nshell = IPython.InteractiveShell.instance()\n"
    notebook += f"for cell in {cells!r}: shell.run_cell(cell, True)"
    arguments = {"file": ["caller.py"], "notebook": ["-c", notebook], "prompt": ["-c", "\n".join(cells)]}[how]
    command = ["env", f"IPYTHONDIR={folder}/.ipython", sys.executable, *arguments]
    return subprocess.run(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout


@pytest.mark.parametrize("how", ["file", "notebook"])
def test_an_env_that_the_caller_defines_trains_with_no_guard(tmp_path, how):
    assert "result done 10.0 None" in call(how, CELLS, tmp_path)


@pytest.mark.parametrize(
    ("how", "more", "message"),
    [
        (
            "file",
            "PAY = open(os.devnull)",
            "Walk cannot be archived: it uses the global PAY, which is a TextIOWrapper",
        ),
        ("prompt", "", "%%writefile mine.py"),
    ],
)
def test_what_cannot_be_archived_is_refused_with_what_to_do(tmp_path, how, more, message):
    assert message in call(how, [*CELLS[:-1], more, CELLS[-1]], tmp_path)
