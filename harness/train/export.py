"""The worker behind `export RUN`. It needs the user's code for an own module or agent, and no env."""

from pathlib import Path

from harness.config import schema
from harness.envs import code
from harness.envs.spec import Interface, Spec
from harness.runs.folder import RunFolder
from harness.runs.policies import Policy
from harness.train.ahead import import_agent
from harness.worker import messages
from harness.worker.link import Link, run_worker


def main(link: Link) -> None:
    task = link.task
    code.enter(task.code, link.scratch, task.config["env"])
    config, folder = schema.validate(task.config), RunFolder(Path(task.folder))
    from harness.agents import exports
    from harness.rl.policy import portable

    policy = Policy.unpack(folder.start_weights.read_bytes(), "The policy")
    module = portable(
        config, Spec.model_validate(task.spec), Interface.model_validate(task.interface), policy
    )
    notes = {"agent": config.agent.name, "env": config.env.id, "step": str(policy.step)}
    write = exports.write_onnx if task.format == "onnx" else exports.write_rl_module
    write(module, folder.exports, notes | {"frame_stack": str(config.env.frame_stack)})
    link.send(messages.Finished(answer={"inputs": module.input_names}))


if __name__ == "__main__":
    run_worker(main, import_agent)
