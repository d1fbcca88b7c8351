"""Translates APPO and IMPALA, which we do not have, into agent=rllib. That runs RLlib's new API stack."""

from harness.host.importing import rllib_keys
from harness.host.importing.translation import Translation

ALGORITHMS = ("appo", "impala")
SAME = (
    "gamma grad_clip grad_clip_by train_batch_size train_batch_size_per_learner rollout_fragment_length "
    "batch_mode vtrace vtrace_clip_rho_threshold vtrace_clip_pg_rho_threshold vf_loss_coeff "
    "broadcast_interval learner_queue_size num_learners "
    "evaluation_interval evaluation_duration evaluation_duration_unit"
)
ONLY_APPOS = (
    "clip_param use_kl_loss kl_coeff kl_target tau target_network_update_freq target_worker_clipping "
    "use_circular_buffer circular_buffer_num_batches circular_buffer_iterations_per_batch"
)
# Each of today's names, and then its older ones. A schedule takes the place of its number.
RENAMED: dict[str, tuple[str, ...]] = {
    "lr": ("lr_schedule", "lr"),
    "entropy_coeff": ("entropy_coeff_schedule", "entropy_coeff"),
    "num_epochs": ("num_epochs", "num_sgd_iter"),
    "minibatch_size": ("minibatch_size", "sgd_minibatch_size"),
    "lambda_": ("lambda_", "lambda"),
}


def translate(translation: Translation, algorithm: str) -> None:
    translation.groups["agent"] = "rllib"
    translation.settings["agent.algorithm"] = algorithm.upper()
    names = SAME.split()
    renamed = dict(RENAMED)
    if algorithm == "appo":
        names += ONLY_APPOS.split()
    else:
        del renamed["lambda_"]
    spellings: dict[str, tuple[str, ...]] = {name: (name,) for name in names}
    spellings |= renamed
    for name in rllib_keys.MODEL:
        older = name.replace("head_", "post_")
        spellings[f"model_config.{name}"] = tuple(
            dict.fromkeys([f"model_config.{name}", f"model_config.{older}", f"model.{older}"])
        )
    for name, keys in spellings.items():
        key = translation.spelling(*keys)
        if translation.given.get(key) is None:
            continue
        for value in translation.arguments({key: translation.given[key]}, "config").values():
            translation.put({f"agent.config.{name}": value}, key)
    why = "agent=rllib has those of the Ray that we pin, in its new API stack"
    translation.differs("the defaults of the file's own version of RLlib", why)
