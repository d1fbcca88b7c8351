"""The worker behind `export RUN`. It writes the policy, and plays what it wrote beside the run's own."""

from pathlib import Path
from typing import TYPE_CHECKING

from harness.config import schema
from harness.config.schema import Config
from harness.envs import code
from harness.envs.pool import EnvPool
from harness.envs.spec import Interface, Spec
from harness.envs.transport.clients import Lost
from harness.errors import CannotMakeEnv, EnvFault
from harness.job.collector import open_pool
from harness.storage.folder import RunFolder
from harness.storage.policies import Policy
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import Link
from harness.worker.protocol.tasks import ExportTask

if TYPE_CHECKING:
    from harness.rl.export_check import Episode, Play
    from harness.rl.portable import Portable


def main(link: Link[ExportTask]) -> None:
    task = link.task
    code.enter(task.code, link.scratch, task.config["env"])
    config = schema.validate(task.config)
    folder = RunFolder(Path(task.folder))
    policy = Policy.unpack(folder.start_weights.read_bytes(), "The policy")
    from harness.rl import export_check
    from harness.rl.policy import portable, trained_agent

    spec = Spec.model_validate(task.spec)
    if task.interface:
        module = portable(config, spec, Interface.model_validate(task.interface), policy)
        episodes = export_check.play_drawn(module, trained_agent(config, spec, policy))
    else:
        module, episodes = play_in_env(config, open_pool(config, link), policy, link)
    link.heartbeat.beat(Phase.SAVING)  # A compiler may take long over a large policy.
    play = write(module, task.format, folder.exports, config, policy)
    export_check.require_same(module, play, episodes, lambda: link.heartbeat.beat(Phase.WORKING))
    answer = {
        "inputs": module.input_names,
        "interface": module.interface.model_dump(mode="json"),
        "steps": sum(map(len, episodes)),
    }
    link.send(messages.Finished(answer=answer))


def play_in_env(
    config: Config, pool: EnvPool, policy: Policy, link: Link[ExportTask]
) -> "tuple[Portable, list[Episode]]":
    """Returns the policy for the env's wrappers as they are, and episodes of the run's own policy there."""
    from harness.rl import export_check
    from harness.rl.evaluation import EnvFailed, Evaluator
    from harness.rl.policy import portable, trained_agent

    evaluator = Evaluator(config, trained_agent(config, pool.spec, policy), pool, link)
    evaluator.use_env_of(policy)
    try:
        evaluator.make_env()
        interface = Interface(**pool.call_evaluation_env("describe")["interface"])
        module = portable(config, pool.spec, interface, policy)
        return module, export_check.play_in_env(module, evaluator, pool, config.seed)
    except (EnvFailed, Lost) as error:
        if isinstance(error.__cause__, CannotMakeEnv):
            raise CannotMakeEnv(str(error)) from error
        raise EnvFault(str(error)) from error
    finally:
        pool.close()


def write(module: "Portable", kind: str, path: Path, config: Config, policy: Policy) -> "Play":
    """Writes the policy in a format, and returns a function that plays what was written."""
    from harness.agents import exports
    from harness.rl import export_check
    from harness.rl.c_export import compiled, source

    notes = exports.notes(module, config, policy)
    if kind == "onnx":
        exports.write_onnx(module, path, notes)
        return exports.read_onnx(path)
    if kind == "c":
        return compiled.read(path, source.write_policy(module, path, notes))
    if kind == "rlmodule":
        exports.write_rl_module(module, path, notes)
        return exports.read_rl_module(path)
    return export_check.in_torch(module)
