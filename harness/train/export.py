"""The job behind `export RUN`. It needs the user's code for an own module, and no env."""

from harness.envs.spec import Interface, Spec
from harness.runs.policies import Policy
from harness.train import setup
from harness.worker.link import Link, run_job


def main(link: Link) -> None:
    config, folder = setup.open_job(link)
    from harness.agents import exports
    from harness.train.acting import portable

    policy = Policy.unpack(folder.start_weights.read_bytes(), "The policy")
    module = portable(config, Spec(**link.job["spec"]), Interface(**link.job["interface"]), policy)
    notes = {"agent": config.agent.name, "env": config.env.id, "step": str(policy.step)}
    write = exports.write_onnx if link.job["format"] == "onnx" else exports.write_rl_module
    write(module, folder.exports, notes | {"frame_stack": str(config.env.frame_stack)})
    link.send("finished", inputs=module.input_names)


if __name__ == "__main__":
    run_job(main)
