"""A stored program serves a later start in the very same state, and no other."""

import collections
import enum
import fractions
import functools
import os
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.updates import LEARNERS
from harness.compiler import encoding, fingerprints, store
from harness.compiler.tracing import Trace
from harness.job import compiled
from harness.storage import programs
from harness.storage.folder import RunFolder
from tests.compiler.test_python_state import CASES, Learner, X

MOST_BYTES = 2**20
Pair = collections.namedtuple("Pair", ["first", "second"])


class Mode(enum.Enum):
    ON = 1


@pytest.fixture
def folder(tmp_path):
    store.use(store.Store(tmp_path / "programs", b"key", MOST_BYTES))
    yield tmp_path / "programs"
    store.use(None)


@pytest.fixture
def traces(folder, monkeypatch):
    """Has an entry for each trace. A new `compiled` of a function knows only what is stored, as a restart."""
    made = []
    build = Trace.build
    monkeypatch.setattr(Trace, "build", lambda *arguments: made.append(1) or build(*arguments))
    return made


@pytest.mark.parametrize("name", ["crossq", "c51"])
def test_a_loaded_update_gives_the_bits_of_a_traced_one(name, traces):
    def train():
        torch.manual_seed(0)
        learner = LEARNERS[name](8)
        update = compiled(learner.update)
        losses = [update(*learner.batch(6)) for _ in range(3)]
        return losses, learner.state_dict()

    traced = train()
    traces.clear()
    torch.testing.assert_close(train(), traced, rtol=0, atol=0)
    assert not traces


def test_an_optimizer_that_was_restored_finds_its_program(traces):
    learner = LEARNERS["pqn"](8)
    for _ in range(2):
        compiled(learner.update)(*learner.batch(6))
    traces.clear()
    learner.optimizer.load_state_dict(learner.optimizer.state_dict())
    compiled(learner.update)(*learner.batch(6))
    assert not traces


@pytest.mark.parametrize("name", CASES)
def test_a_restart_before_every_call_never_gets_the_program_of_another_state(name, folder):
    function, change = CASES[name]
    ours = Learner()
    theirs = Learner()
    fast = compiled(function)
    for step in [0, 1, 2, 5, 10, 1]:
        torch.testing.assert_close(compiled(function)(ours, X), function(theirs, X), rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(fast(ours, X), function(theirs, X), rtol=1e-4, atol=1e-5)
        change(ours, step)
        change(theirs, step)


def test_followed_numbers_and_their_branches_come_back(traces):
    function, _ = CASES["a counter inside"]
    ours = Learner()
    theirs = Learner()
    for steps in (14, 7):
        traces.clear()
        fast = compiled(function)
        for _ in range(steps):
            torch.testing.assert_close(fast(ours, X), function(theirs, X))
    assert not traces
    assert torch.equal(ours.mean, theirs.mean)


def test_results_keep_their_containers_and_constants(traces):
    def function(x):
        return Pair(x.t() * torch.tensor([1.0, 2, 3]), {Mode.ON: [None, -0.0, np.float32(2), x.dtype, b"a"]})

    traced = compiled(function)(X)
    traces.clear()
    assert repr(compiled(function)(X)) == repr(traced)
    assert not traces


def test_a_loaded_program_still_stops_at_a_bad_index_and_names_todays_file(traces):
    def function(index):
        return X[index]

    compiled(function)(torch.tensor([0]))
    traces.clear()
    function.__code__ = function.__code__.replace(co_filename="moved.py")
    with pytest.raises(IndexError, match=r"at moved.py:\d+"):
        compiled(function)(torch.tensor([3]))
    assert not traces


def test_changed_code_is_traced_again(folder):
    def helper(x):
        return x * 2

    def function(x):
        return helper(x)

    assert torch.equal(compiled(function)(X), X * 2)
    constants = [3 if each == 2 else each for each in helper.__code__.co_consts]
    helper.__code__ = helper.__code__.replace(co_consts=tuple(constants))
    assert torch.equal(compiled(function)(X), X * 3)


def test_a_changed_file_or_another_torch_is_traced_again(traces, tmp_path, monkeypatch):
    def is_traced():
        traces.clear()
        fingerprints.of_software.cache_clear()
        compiled(lambda x: x + 1)(X)
        fingerprints.of_software.cache_clear()
        return bool(traces)

    def import_patches(text):
        module = ModuleType("patches")
        module.__file__ = str(tmp_path / f"{text}.py")
        (tmp_path / f"{text}.py").write_text(text)
        monkeypatch.setitem(sys.modules, "patches", module)

    import_patches("one")
    assert is_traced()
    assert not is_traced()
    import_patches("two")
    assert is_traced()
    monkeypatch.setattr(torch, "__version__", "2.0")
    assert is_traced()


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: content[:100] + bytes([content[100] ^ 1]) + content[101:],
    ],
)
def test_a_damaged_file_is_traced_again_and_never_decoded(damage, folder, monkeypatch):
    compiled(torch.tanh)(X)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    monkeypatch.delattr(encoding, "decode")
    torch.testing.assert_close(compiled(torch.tanh)(X), X.tanh())


def test_a_file_that_another_key_has_sealed_is_never_decoded(folder, monkeypatch):
    compiled(torch.tanh)(X)
    store.use(store.Store(folder, b"another", MOST_BYTES))
    monkeypatch.delattr(encoding, "decode")
    torch.testing.assert_close(compiled(torch.tanh)(X), X.tanh())


def test_each_run_and_each_user_has_a_key_of_its_own(tmp_path, monkeypatch):
    def key(user, run):
        programs._secret.cache_clear()
        monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / user))
        return programs.key_for(RunFolder(tmp_path / run))

    first = key("me", "a")
    assert key("me", "a") == first
    assert key("me", "b") != first
    assert key("you", "a") != first
    assert os.name == "nt" or (tmp_path / "me" / "programs.key").stat().st_mode & 0o077 == 0


def test_the_oldest_files_and_a_killed_writes_draft_make_room(tmp_path):
    small = store.Store(tmp_path, b"key", 3 * store.BLOCK_BYTES)
    (tmp_path / "000000001-a.tmp").write_bytes(b"half")
    for number in range(5):
        assert small.write("a", bytes([number]))
    assert not small.write("a", np.random.default_rng(0).bytes(3 * store.BLOCK_BYTES))
    assert small.read("a") == [b"\4", b"\3", b"\2"]
    assert len(list(tmp_path.iterdir())) == 3


def test_a_folder_that_cannot_be_written_stops_nothing(folder):
    folder.write_text("a file")
    torch.testing.assert_close(compiled(torch.tanh)(X), X.tanh())


def test_a_link_in_the_folders_place_loses_nobody_a_file(folder, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes").write_text("keep")
    folder.symlink_to(tmp_path / "mine")
    compiled(torch.tanh)(X)
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["notes"]


def test_an_object_that_cannot_be_compared_is_named_and_never_frozen(folder, capsys):
    def function(state, x):
        return x * float(state.share)

    state = SimpleNamespace()
    fast = compiled(function)
    for count in (2, 4):
        state.share = fractions.Fraction(1, count)
        assert torch.equal(fast(state, X), X / count)
    assert "at each start: it reads argument 1.share, where a Fraction" in capsys.readouterr().err
    assert not folder.exists()


def test_a_cached_function_is_not_stored(folder):
    scales = [2]
    scale = functools.cache(lambda: scales[0])
    scale()
    compiled(lambda x: x * scale())(X)
    assert not folder.exists()


def test_code_that_is_patched_into_torch_is_not_stored(folder, monkeypatch, capsys):
    monkeypatch.setattr(nn.Identity, "forward", lambda _, x: x * 2)
    assert torch.equal(compiled(nn.Identity())(X), X * 2)
    assert "no attribute, closure or global leads to" in capsys.readouterr().err
    assert not folder.exists()
