import pytest
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig

from harness.agents.rllib.settings import apply_settings
from harness.config.compose import compose
from harness.errors import Refused


def applied(*overrides, kind=PPOConfig, **options):
    config = kind()
    apply_settings(config, compose(["agent=rllib", *overrides]).agent, **options)
    return config


def test_settings_reach_rllib():
    config = applied("agent.lr=0.25", "agent.config.lambda_=0.5", "agent.config.model_config.use_lstm=true")
    assert config.lr == 0.25
    assert config.lambda_ == 0.5
    assert config.model_config["use_lstm"]


@pytest.mark.parametrize(
    ("key", "message"), [("clip_parm", "Did you mean clip_param"), ("num_env_runners", "train.runners")]
)
def test_a_typo_or_a_setting_that_the_plan_owns_is_refused(key, message):
    with pytest.raises(Refused, match=message):
        applied(f"agent.config.{key}=1")


def test_rllibs_other_spellings_are_taken():
    config = applied("agent.config={lambda: 0.5, num_sgd_iter: 3, train_batch_size: 300, framework: torch}")
    assert config.lambda_ == 0.5
    assert config.num_epochs == 3
    assert config.train_batch_size_per_learner == 300


@pytest.mark.parametrize(
    ("kind", "setting", "remedy"),
    [
        (PPOConfig, "model.fcnet_hiddens=[8]", "Use agent.config.model_config"),
        (PPOConfig, "sgd_minibatch_size=8", "Use agent.config.minibatch_size"),
        (PPOConfig, "observation_filter=MeanStdFilter", "env_to_module_connector"),
        (PPOConfig, "vf_share_layers=true", "model_config.vf_share_layers"),
        (PPOConfig, "lr_schedule=[[0,0.1],[9,0.2]]", "Use agent.config.lr"),
        (PPOConfig, "clip_rewards=true", "env.clip_reward"),
        (PPOConfig, "num_workers=2", "train.runners"),
        (PPOConfig, "monitor=true", "Leave it out"),
        (PPOConfig, "training.lr=0.1", "directly under agent.config"),
        (PPOConfig, "model_config.use_lsmt=true", "Did you mean use_lstm"),
        (IMPALAConfig, "num_gpus=1", "budget.gpus"),
        (IMPALAConfig, "opt_type=rmsprop", "learner_class"),
        (SACConfig, "train_batch_size=8", "train_batch_size_per_learner"),
        (SACConfig, "learning_starts=8", "num_steps_sampled_before_learning_starts"),
    ],
)
def test_a_setting_that_rllib_would_ignore_is_refused_with_the_one_that_works(kind, setting, remedy):
    with pytest.raises(Refused, match=remedy):
        applied(f"agent.config.{setting}", kind=kind)


def test_an_outdated_setting_passes_if_it_changes_nothing_or_the_run_has_begun():
    assert applied("agent.config={observation_filter: NoFilter, num_gpus: 0}").num_gpus == 0
    assert applied("agent.config.sgd_minibatch_size=8", is_resumed=True).minibatch_size == 128


def test_a_tuple_reaches_rllib_as_one():
    assert applied("agent.config.n_step=(2,5)", kind=SACConfig).n_step == (2, 5)
