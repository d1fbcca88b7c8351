"""What the translations of both libraries' networks share."""

from typing import Any

from harness.host.importing.translation import Translation, rounded
from harness.host.importing.values import Code

# By their names in lower case, without underscores.
ACTIVATIONS = {
    "relu": "relu",
    "tanh": "tanh",
    "elu": "elu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "leakyrelu": "leaky_relu",
}


def activation(translation: Translation, key: str) -> str | None:
    """Returns our name for the activation at this key, which is a word or one of torch's classes."""
    given = translation.given.get(key, translation.defaults.get(key))
    name = given.text if isinstance(given, Code) else str(given)
    return ACTIVATIONS.get(name.rpartition(".")[2].lower().replace("_", ""))


def put_activation(translation: Translation, ours: str, key: str) -> None:
    name = activation(translation, key)
    if name:
        translation.put({ours: name}, key)
    else:
        known = ", ".join(dict.fromkeys(ACTIVATIONS.values()))
        translation.lacks(key, why=f"we have only {known}", nearest={ours: "relu"})


def put_layers(translation: Translation, actor: list[int], critic: list[int], *keys: str) -> None:
    """Sets the layers for vectors."""
    ours: dict[str, Any] = {"agent.hidden": actor or [64]}
    if critic and critic != actor:
        ours["agent.critic_hidden"] = critic
    if actor and critic:
        translation.put(ours, *keys)
    else:
        translation.lacks(*keys, why="our networks have at least one hidden layer", nearest=ours)


def put_memory(translation: Translation, size_key: str, steps: int, *keys: str) -> None:
    """Gives PPO an LSTM, whose gradients reach back by so many steps, as far as its batches allow."""
    settings = translation.settings
    envs = settings["train.envs"] * max(1, settings.get("train.runners", 0))
    longest = min(settings["agent.batch_size"], -(-settings["agent.rollout_steps"] // envs))
    nearest = {
        "agent.recurrent": "lstm",
        "agent.recurrent_size": translation.count(size_key, 1),
        "agent.sequence_steps": min(steps, longest),
    }
    why = "our LSTM comes after the hidden layers, and the heads see both its input and its output"
    translation.lacks(*keys, size_key, why=why, nearest=nearest)


def put_tau(translation: Translation, moves_per_ours: float, *keys: str, note: str = "") -> None:
    """Sets how far the targets move, where the source moves them so many times for each of our moves."""
    tau = translation.number("tau")
    if moves_per_ours == 1 or not 0 <= tau <= 1:  # The experiment's check refuses a bad one.
        translation.put({"agent.tau": tau}, "tau", *keys, note=note or "its targets move as often as ours")
        return
    nearest = {"agent.tau": rounded(1 - (1 - tau) ** moves_per_ours)}
    why = note or "our targets move at each update"
    translation.lacks("tau", *keys, why=f"{why}, so tau is changed to keep their speed", nearest=nearest)


def put_target_copies(translation: Translation, every_steps: int, *keys: str, note: str = "") -> None:
    """Sets how often DQN copies its network, where the source moves its target by `tau` so often."""
    tau = translation.number("tau")
    if 1e-9 < tau < 1:
        nearest = {"agent.target_every_steps": round(every_steps / tau)}
        translation.lacks(*keys, "tau", why="our DQN's target is a whole copy", nearest=nearest)
    elif tau == 1:
        translation.put({"agent.target_every_steps": every_steps}, *keys, "tau", note=note)
    else:
        translation.problems.add([f"tau={tau}: must be above 0, and at most 1."])
