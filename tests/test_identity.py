"""The names that a job's environment gives it."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exporter import identity
from exporter.identity import Rendezvous
from tests.support.job import ROOT

POD = {"KUBERNETES_SERVICE_HOST": "k", "POD_NAMESPACE": "team"}
TASK = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}
INDEXED = {"JOB_COMPLETION_INDEX": "1"}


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
        ({"SLURM_JOB_ID": "42", "TORCHELASTIC_RUN_ID": "42"}, "slurm-42"),
        (TASK | {"SLURM_JOB_ID": "7", "TORCHELASTIC_RUN_ID": "7"}, "slurm-7_2"),
        (TASK | {"SLURM_JOB_ID": "9"}, "slurm-7_2"),
        (POD | {"JOB_NAME": "llama", "TORCHELASTIC_RUN_ID": "llama"}, "team/llama"),
        (POD | {"RAY_CLUSTER_NAME": "rl-x7k", "RAY_JOB_ID": "02"}, "team/rl-x7k/ray-02"),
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


def k8s_job(host, environ):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(identity, "host_name", lambda: host)
        return identity.scheduler(POD | environ).get("k8s_job")


@pytest.mark.parametrize(
    ("host", "environ", "name"),
    [
        ("exp-1-1", INDEXED | {"MASTER_ADDR": "exp-1-0.exp-1"}, "exp-1"),
        ("exp-2-1", INDEXED | {"MASTER_ADDR": "exp-2-0.exp.team.svc.cluster.local"}, "exp-2"),
        ("exp-2-1", INDEXED | {"MASTER_ADDR": "exp-2"}, "exp-2"),  # a Service
        ("exp-2-1", INDEXED | {"MASTER_ADDR": "10.1.2.3"}, "exp-2"),
        ("a-worker-1", INDEXED | {"MASTER_ADDR": "a-worker-0.peers"}, "a-worker"),
        # JobSet, and a Kubeflow TrainJob, which is one
        ("a-gpu-3-1", INDEXED | {"MASTER_ADDR": "a-lead-0-0.a"}, "a"),
        ("a-gpu-3-1", INDEXED | {"MASTER_ADDR": "a-lead-0-0.a", "JOB_NAME": "a-gpu-3"}, "a"),
        ("a-gpu-3-1", INDEXED | {"MASTER_ADDR": "a-lead-0-0.a", "JOB_NAME": "mine"}, "mine"),
        ("a-gpu-3-1", INDEXED | {"MASTER_ADDR": "a-lead-0-0.peers"}, "a-lead-0"),
        ("a-2-node-0-1", INDEXED | {"PET_MASTER_ADDR": "a-2-node-0-0.a-2"}, "a-2"),
        # PyTorchJob: with a master, as its master may see it, and elastic
        ("exp-2-worker-4", {"MASTER_ADDR": "exp-2-master-0"}, "exp-2"),
        ("exp-2-master-0", {"MASTER_ADDR": "localhost"}, "exp-2"),
        ("exp-2-worker-4", {"MASTER_ADDR": "exp-2-worker-1"}, "exp-2"),
        ("rl-x7k-gpu-worker-27456", {"RAY_CLUSTER_NAME": "rl-x7k"}, "rl-x7k"),
        ("exp-2", {"MASTER_ADDR": "localhost"}, None),  # a bare pod
    ],
)
def test_the_kubernetes_job_of_a_pod(host, environ, name):
    assert k8s_job(host, environ) == name


@settings(derandomize=True)
@given(
    st.lists(st.sampled_from(["exp", "0", "1", "worker", "node"]), min_size=1), st.integers(0, 99)
)
def test_any_name_is_found_again_in_the_names_of_its_pods(words, index):
    name = "-".join(words)
    for host, environ in (
        (f"{name}-{index}", INDEXED | {"MASTER_ADDR": f"{name}-0.{name}"}),
        (f"{name}-gpu-2-{index}", INDEXED | {"MASTER_ADDR": f"{name}-lead-0-0.{name}"}),
        (f"{name}-worker-{index}", {"MASTER_ADDR": f"{name}-master-0"}),
    ):
        assert k8s_job(host, environ) == name


@pytest.mark.parametrize(
    "options",
    [
        "-m",
        "-W ignore -m",
        "-Wignore -um",
        "-X dev -uW ignore -m",
        "--check-hash-based-pycs never -m",
    ],
)
@pytest.mark.parametrize(("module", "answer"), [("deepspeed", "True"), ("train", "False")])
def test_a_launcher_is_known_behind_pythons_own_options(tmp_path, options, module, answer):
    script = "from exporter import identity; print(identity.is_launcher())"
    (tmp_path / f"{module}.py").write_text(script)
    command = [sys.executable, *options.split(), module, "-m", "torchrun"]
    env = {"PYTHONPATH": str(ROOT)}
    assert subprocess.check_output(command, cwd=tmp_path, env=env, text=True).strip() == answer


def test_a_program_given_as_text_has_no_name():
    assert identity.program(["python", "-uc", "ray", "torchrun"]) == ""
    assert identity.program(["python", "-mtorch.distributed.run"]) == "torch.distributed.run"
