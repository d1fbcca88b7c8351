"""Settings that look like secrets, and the variables that take their place. Every secret here is made up."""

import pytest

from harness.config import compose, requirements, secret_settings
from harness.errors import Refused
from harness.util import secret_values, trees

SECRET = "m4de-up-s3cret"
SCRIPT = ["agent=script", "agent.path=train.py"]


@pytest.mark.parametrize(
    ("key", "overrides"),
    [
        ("env.kwargs.api_key", [f"env.kwargs.api_key={SECRET}"]),
        ("env.kwargs.login.dbPassword", [f"env.kwargs.login={{dbPassword:{SECRET}}}"]),
        ("env.kwargs.password", ["env.kwargs.password=12345678"]),
        ("env.kwargs.server", [f"env.kwargs.server='postgres://me:{SECRET}@127.0.0.1/db'"]),
        ("env.kwargs.url", [f"env.kwargs.url='http://127.0.0.1/sim?a=1&access_token={SECRET}'"]),
        ("env.kwargs.header", [f"env.kwargs.header='Bearer {SECRET}'"]),
        ("env.kwargs.x", ["env.kwargs.x=hf_" + "a" * 30]),
        ("env.reset_options.token", [f"env.reset_options.token={SECRET}"]),
        ("env.variables.WANDB_API_KEY", [f"env.variables.WANDB_API_KEY={SECRET}"]),
        ("env.wrappers.secret", [f"env.wrappers=[{{_target_:a.B,secret:{SECRET}}}]"]),
        ("callbacks.token", [f"callbacks=[{{_target_:a.B,token:{SECRET}}}]"]),
        ("agent.settings.hf_token", [*SCRIPT, f"agent.settings.hf_token={SECRET}"]),
        ("agent.args", [*SCRIPT, f"agent.args=--api-key {SECRET}"]),
        ("agent.args", [*SCRIPT, f"agent.args=--api-key={SECRET}"]),
        ("agent.args", ["agent=script", f"agent.args=sh -c 'API_KEY={SECRET} python a.py'"]),
        ("launcher.options", ["launcher=slurm", f"launcher.options=--export=ALL,TOKEN={SECRET}"]),
    ],
)
def test_a_secret_is_refused_unseen_and_a_false_alarm_has_a_way_out(key, overrides):
    with pytest.raises(Refused, match=r"env\.secrets=\[NAME\]") as refusal:
        compose.compose(overrides)
    assert f"env.not_secret=[{key}]" in str(refusal.value)
    assert SECRET not in str(refusal.value)
    stored = compose.compose([*overrides, f"env.not_secret=[{key}]"]).but(env={"not_secret": []}).plain()
    hidden = secret_settings.hidden(stored)
    assert secret_values.HIDDEN in str(hidden)
    assert SECRET not in str(hidden)


@pytest.mark.parametrize(
    "override",
    [
        *("env.kwargs.max_tokens=512", "env.kwargs.pad_token=PADDING", "env.kwargs.obs_key=image"),
        *("env.kwargs.token_file=/etc/sim/key", "env.kwargs.secret_word=apple", "env.kwargs.secret=42"),
        *("env.kwargs.api_key=null", "env.kwargs.auth=false", "env.kwargs.credentials=sim/login.json"),
        *(
            "env.kwargs.url='http://127.0.0.1:80/a@b'",
            "env.kwargs.render_pass=depth",
            "env.kwargs.bypass=some",
        ),
        *("env.pip=[a @ git+ssh://git@example.org/a.git@main]", "env.pip=[rest-auth==1.2.3.4,token>=0.1.22]"),
    ],
)
def test_an_ordinary_setting_is_no_secret(override):
    assert secret_settings.find(compose.compose([override]).plain()) == {}


def test_a_stored_run_keeps_its_secret_and_gains_no_other():
    stored = compose.compose([]).but(env={"kwargs": {"api_key": SECRET}})
    assert compose.amend(stored, ["train.steps=5"]).env.kwargs == {"api_key": SECRET}
    with pytest.raises(Refused, match="looks like a secret"):
        compose.changed(stored, ["env.kwargs.password=another-one"])


def test_a_token_in_a_requirements_file_is_pointed_to_a_variable(tmp_path):
    (tmp_path / "requirements.txt").write_text(f"--extra-index-url https://me:{SECRET}@example.org/s\nsim")
    with pytest.raises(Refused, match=r"Write \$\{NAME\} in its place") as refusal:
        requirements.resolved(compose.compose([f"env.code={tmp_path}"]), print)
    assert SECRET not in str(refusal.value)


def test_a_variable_is_taken_as_typed():
    typed = ["env.variables.A=007", "env.variables.DISPLAY=:0", "env.variables.B=True"]
    assert compose.compose(typed).env.variables == {"A": "007", "DISPLAY": ":0", "B": "True"}


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["env.variables.OMP_NUM_THREADS=3"], "train.threads"),
        (["env.secrets=PYTHONPATH"], "env.code"),
        (["env.secrets=A-B"], "a variable's name"),
        (["env.secrets=A", "env.variables.A=1"], "in both"),
    ],
)
def test_a_variable_that_would_not_be_obeyed_is_refused(overrides, words):
    with pytest.raises(Refused, match=words):
        compose.compose(overrides)


def test_output_hides_a_secret_that_is_cut_quoted_or_of_several_lines():
    hider = secret_values.Hider(["first/line+0123456789\nsecond-line"])
    assert hider.hide_in_output("key: first/line+01") == "key: <hidden>"
    assert hider.hide_in_output("+0123456789 was it") == "<hidden> was it"
    assert hider.hide_in_output("?k=first%2Fline%2B0123456789") == "?k=<hidden>"
    assert hider.hide_in_output("second-line") == "<hidden>"


def test_saved_state_holds_a_secrets_name_and_gets_its_present_value_back(monkeypatch):
    monkeypatch.setenv(secret_values.NAMES_VARIABLE, "SIM_KEY")
    monkeypatch.setenv("SIM_KEY", SECRET)
    stored = trees.split({"header": f"Bearer {SECRET}"})
    assert SECRET not in str(stored)
    monkeypatch.setenv("SIM_KEY", "the-next-one")
    assert trees.join(*stored) == {"header": "Bearer the-next-one"}
