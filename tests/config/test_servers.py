import pytest
import yaml

from harness.config import frozen, schema, servers
from harness.config.compose import Sources, amend, compose
from harness.config.folders import Folders
from harness.errors import Refused
from harness.storage import configs

COMMAND = "env.server.command=[./sim,{port}]"
TWO = "env.server.address=[a:1,b:2]"


def served(*overrides):
    return compose(["env=cartpole", *overrides])


def test_a_command_alone_is_enough():
    config = served(COMMAND)
    assert config.env.sidecar
    assert config.env.own_server.memory == 2**30
    assert config.gpus == 0
    assert config.evaluates_apart


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("[python, sim.py, --port={port}, 0.10]", ["python", "sim.py", "--port={port}", "0.10"]),
        ("[sim,'a, b',{address},true]", ["sim", "a, b", "{address}", "true"]),
        ("sim --name 'a, b' -p {port}", ["sim", "--name", "a, b", "-p", "{port}"]),
        ("'sim {port}'", ["sim", "{port}"]),
    ],
)
def test_a_command_is_read_as_typed(typed, words):
    assert served(f"env.server.command={typed}").env.server.command == words


def test_a_file_may_have_part_of_the_block_and_placeholders_with_no_quotes(tmp_path, monkeypatch):
    (tmp_path / "conf/env").mkdir(parents=True)
    text = "id: a:B\nkwargs:\n  port: {port}\nserver:\n  command: [sim, -n, 3, {port}]\n  memory: 2g\n"
    (tmp_path / "conf/env/mine.yaml").write_text(text)
    monkeypatch.chdir(tmp_path)
    env = compose(["env=mine"], Sources(Folders.find())).env
    assert env.server.command == ["sim", "-n", "3", "{port}"]
    assert env.server.ready == "connect"
    assert env.sidecar
    assert servers.filled_arguments(env.kwargs, "h:7") == {"port": 7}


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("{port}", 7),
        ("{port+3}", 10),
        ("{host}", "::1"),
        ("tcp://{address}/x", "tcp://[::1]:7/x"),
        ("({host},{port})", {"_tuple_": ["::1", 7]}),
        ("{to:{address},n:1}", {"to": "[::1]:7", "n": 1}),
        ("'{other} {port}'", "{other} 7"),
    ],
)
def test_an_argument_gets_the_address(typed, value):
    kwargs = served(COMMAND, f"env.kwargs.x={typed}").env.kwargs
    assert servers.filled_arguments(kwargs, "[::1]:7") == {"x": value}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.server.memory=1GiB"], "needs env.server.command"),
        (["env.server.command=[sim]"], "must tell the server its port"),
        (["env.server.command=[sim]", "env.server.default_port=9", "train.runners=2"], "cannot all listen"),
        (["env.server.command=[sim,{port},{port+1}]"], "needs env.server.ports=2"),
        (["env.server.command=sim 'a"], "No closing quotation"),
        ([COMMAND, "env.sidecar=false"], "needs env.sidecar=true"),
        ([COMMAND, "train.envs=4"], "train.envs=1 train.runners=4"),
        ([COMMAND, "env.server.ready=soon"], "module:function"),
        ([COMMAND, "agent=rllib"], "only by env.server.address"),
        (["env.server.address=a:99999"], "HOST:PORT"),
        ([TWO, "train.runners=3"], "needs 3 for training"),
        ([TWO, "train.runners=2", "env.server.evaluation=true"], "one more address"),
        (["env.server.address=[a:1,a:1]"], "names one twice"),
    ],
)
def test_a_server_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(Refused, match=message):
        served(*overrides)


def test_an_address_beyond_the_runners_is_for_evaluation_and_for_eval():
    config = served("env.server.address=[a:1,[::1]:2,c:3]", "train.runners=2")
    assert [config.env.server.address_of(host) for host in range(3)] == ["a:1", "[::1]:2", "c:3"]
    assert config.evaluates_apart
    assert schema.validate(config.for_playing().plain()).env.server.addresses == ["c:3"]
    assert served(TWO, "train.runners=2").eval_every_steps == 0


def test_a_shared_server_holds_several_envs_and_evaluation():
    config = served(COMMAND, "env.server.shared=true", "train.envs=4")
    assert config.eval_every_steps
    assert not config.evaluates_apart


def test_a_resume_may_change_evaluation_and_not_the_command():
    config = served(COMMAND)
    assert amend(config, ["env.server.evaluation=false"]).eval_every_steps == 0
    with pytest.raises(Refused, match="another run"):
        amend(config, ["env.server.command=[other,{port}]"])


def test_carla_keeps_its_port_with_a_command_that_has_no_placeholder():
    config = compose(["env=carla", "env.server.command=[/bin/bash,CarlaUnreal.sh,-nosound]"])
    assert config.env.server.default_port == 2000
    assert config.eval_every_steps == 0


def test_a_stored_server_of_five_keys_goes_on_as_it_began():
    values = compose(["env=carla"]).plain()
    command = ["/bin/bash", "CarlaUE4.sh"]
    values["env"]["server"] = {"address": None, "image": "c", "command": command, "memory": "8GiB", "gpus": 1}
    config = configs.parse(yaml.safe_dump(values).encode())
    assert config.env.server.default_port == 2000
    assert config.env.server.ready == "none"
    assert config.eval_every_steps == 0
    assert configs.parse(frozen.dump(config)) == config
