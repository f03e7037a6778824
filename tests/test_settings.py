"""Settings, and the names that a job's environment gives it."""

import subprocess
import sys
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

import exporter
from exporter import identity, settings
from exporter.identity import Rendezvous
from exporter.outputs import otlp_settings
from tests.support.job import ROOT, hang_exporter


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90), ("90s", 90), ("5m", 300), (" 5 M\r", 300), ("1h30m", 5400), ("250ms", 0.25),
        (".5", 0.5), ("1e3", 1000), (2.5, 2.5), (timedelta(minutes=2), 120),
    ],
)  # fmt: skip
def test_durations(text, seconds):
    assert settings.duration(text) == seconds


@hypothesis_settings(derandomize=True)
@given(st.text("0123456789.-+e smhx\n", max_size=12) | st.text(max_size=200))
def test_any_text_is_a_positive_time_or_a_clear_error(text):
    try:
        assert 0 < settings.parse("idle_limit", text) < float("inf")
    except settings.SettingError as error:
        assert str(error).startswith("idle_limit=")
        assert "\n" not in str(error)


BAD = {
    "idle_limit": ["5 fortnights", "-1", "0", "nan", "inf", "1 2", "5m-3s", True],
    "dir": ["/proc/nowhere", __file__],
    "run": ["two\nlines", " "],
    "on_hang": ["explode"],
    "on_hang_exec": ["'unclosed", "no-such-program"],
    "prometheus_port": ["65536", "-1", "http"],
    "dump_interval": ["10ms"],
    "log_level": ["loud"],
    "in_process": ["maybe"],
    "meter_provider": [object()],
}


@pytest.mark.parametrize(("name", "value"), [(k, v) for k, values in BAD.items() for v in values])
def test_a_bad_argument_is_an_error_that_names_it(name, value):
    with pytest.raises(exporter.SettingError, match=f"^{name}"):
        exporter.install(**{name: value})
    assert exporter._installation is None


def test_a_bad_variable_is_one_warning_in_a_trainer_and_an_error_on_the_command_line():
    env = {"HANG_EXPORTER_IDLE_LIMIT": "-5"}
    script = (
        "import exporter; exporter.install(); exporter.install(); exporter.step(1);"
        " print(exporter._installation.probe.settings.idle_limit)"
    )
    trainer = subprocess.run(
        [sys.executable, "-W", "error", "-c", script],
        env=env,
        cwd=ROOT,
        text=True,
        capture_output=True,
    )
    problem = "HANG_EXPORTER_IDLE_LIMIT='-5': must be a positive, finite time"
    assert (trainer.returncode, trainer.stdout) == (0, "30.0\n")
    assert trainer.stderr == f"[hang-exporter] {problem}; using the default\n"
    command = hang_exporter("run", "--", "true", env=env)
    assert (command.returncode, command.stderr) == (2, f"hang-exporter: {problem}\n")


def test_every_setting_is_an_argument_of_install_and_is_documented():
    manual = (ROOT / "docs" / "settings.md").read_text()
    for name in settings.Settings._fields:
        assert name in exporter.install.__kwdefaults__
        assert all(variable in manual for variable in settings.variables(name))


@pytest.mark.parametrize(
    ("variables", "metrics", "traces"),
    [
        ({}, None, None),
        ({"ENDPOINT": "http://c:4317"}, ("c", 4317, True), ("c", 4317, True)),
        ({"ENDPOINT": "https://c"}, ("c", 443, False), ("c", 443, False)),
        ({"TRACES_ENDPOINT": "http://t:1", "PROTOCOL": "grpc"}, None, ("t", 1, True)),
    ],
)
def test_otlp_targets(variables, metrics, traces):
    environ = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in variables.items()}
    assert otlp_settings.load(environ, pytest.fail)[:2] == (metrics, traces)
    assert otlp_settings.load(environ | {"OTEL_SDK_DISABLED": "TRUE"}, pytest.fail)[:2] == (
        None,
        None,
    )


POD = {"KUBERNETES_SERVICE_HOST": "k", "POD_NAMESPACE": "team"}


@pytest.mark.parametrize(
    ("environ", "name"),
    [
        ({"TORCHELASTIC_RUN_ID": "exp7"}, "exp7"),
        ({"TORCHELASTIC_RUN_ID": "none", "MASTER_ADDR": "n1", "MASTER_PORT": "29500"}, "n1:29500"),
        ({"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}, f"{identity.host_name()}:29500"),
        ({"SLURM_JOB_ID": "42", "TORCHELASTIC_RUN_ID": "0"}, "slurm-42/0"),
        ({"SLURM_JOB_ID": "42", "SLURM_STEP_ID": "3"}, "slurm-42"),
        (POD | {"JOB_NAME": "llama"}, "team/llama"),
        (POD | {"MASTER_ADDR": "llama-7b-master-0.team.svc"}, "team/llama-7b"),
        (POD | {"MASTER_ADDR": "llama-node-0-0.llama"}, "team/llama"),
        ({"RAY_JOB_ID": "01000000"}, "ray-01000000"),
        ({}, f"{identity.host_name()}-7"),
    ],
)
def test_run_names(environ, name):
    assert identity.run_name(environ, Rendezvous.find(environ), origin=7) == name


def test_two_torchruns_with_one_id_or_in_one_slurm_step_get_a_watcher_each():
    def key(**environ):
        return identity.watcher_key(environ, None, Rendezvous.find(environ), None)

    first, again, second = (
        key(TORCHELASTIC_RUN_ID="1", TORCHELASTIC_ERROR_FILE=f"/tmp/{folder}/attempt_{n}/0/e.json")
        for folder, n in (("a", 0), ("a", 1), ("b", 0))
    )
    assert first == again != second
    step = {"SLURM_JOB_ID": "4", "SLURM_STEP_NUM_TASKS": "2", "TORCHELASTIC_RUN_ID": "none"}
    assert key(**step, MASTER_PORT="1") != key(**step, MASTER_PORT="2")
