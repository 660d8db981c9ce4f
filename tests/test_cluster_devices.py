"""Sharing out GPUs, which needs none."""

from types import SimpleNamespace

import pytest

from resilient import Cluster, hooks
from resilient.runtime import devices

TASKS = {"SLURM_STEP_TASKS_PER_NODE": "2(x4)"}
PER_TASK = TASKS | {"SLURM_GPUS_PER_TASK": "2"}


@pytest.mark.parametrize(
    "hosts, visible, environ, expected",
    [
        ("a b", 2, {}, [[0, 1], [0, 1]]),
        ("a b a b", 4, {}, [[0, 1], [0, 1], [2, 3], [2, 3]]),
        ("a a b", 5, {}, [[0, 1], [2, 3], [0, 1]]),
        ("a a a", 2, {}, [[0], [1], [0]]),
        ("localhost 127.0.0.2", 2, {}, [[0], [1]]),
        ("a a", 0, {}, [[], []]),
        ("a a", 2, PER_TASK, [[0, 1], [0, 1]]),
        ("a a", 2, PER_TASK | {"SLURM_GPU_BIND": "none"}, [[0], [1]]),
        ("a a", 2, PER_TASK | {"SLURM_TRES_BIND": "gres/gpu:none"}, [[0], [1]]),
        ("a a", 2, PER_TASK | {"SLURM_TRES_BIND": "gres/nic:none"}, [[0, 1], [0, 1]]),
        ("a a", 2, TASKS | {"SLURM_TRES_BIND": "gres/nic:none+gres/gpu:per_task:2"}, [[0, 1]] * 2),
        ("a a", 2, TASKS | {"SLURM_TRES_BIND": "gres/gpu:verbose,mask_gpu:3,12"}, [[0, 1]] * 2),
        ("a a", 2, TASKS | {"SLURM_TRES_BIND": "gres/gpu:closest"}, [[0], [1]]),
        ("a a", 2, PER_TASK | {"SLURM_STEP_TASKS_PER_NODE": "1(x4)"}, [[0], [1]]),
    ],
)
def test_shares(hosts, visible, environ, expected):
    workers = tuple(f"{host}:{port}" for port, host in enumerate(hosts.split(), 1))
    shares = [devices.share(Cluster(workers, r), visible, environ) for r in range(len(workers))]
    assert [list(share.gpus) for share in shares] == expected
    assert shares[0].grow == (hosts != "a b")


@pytest.mark.parametrize(
    "chosen, logical, expected",
    [("wxyz", None, (["y", "z"], set("wxyz"))), ("x", None, ([], set())), ("wxyz", 1, ([], set()))],
)
def test_a_share_is_claimed_unless_the_script_has_chosen(chosen, logical, expected):
    visible, growing = [], set()
    config = SimpleNamespace(
        list_physical_devices=lambda kind: list("wxyz"),
        get_visible_devices=lambda kind: list(chosen),
        get_logical_device_configuration=lambda gpu: logical,
        set_visible_devices=lambda gpus, kind: visible.extend(gpus),
        set_memory_growth=lambda gpu, on: on and growing.add(gpu),
    )
    devices.claim(config, Cluster(("a:1", "a:2"), 1), {})
    assert (visible, growing) == expected


@pytest.mark.parametrize(
    "hosts, environ, expected",
    [
        ("a b c d", {}, [[0, 1]] * 4),
        ("a b c c", {}, [[0, 1], [0, 1], [0, 1], [2, 3]]),
        ("a a b b", {}, [[0, 1], [2, 3]] * 2),
        ("a a b b", PER_TASK, [[0, 1], [2, 3]] * 2),
    ],
)
def test_a_share_stays_as_a_pools_hosts_come_and_go(monkeypatch, hosts, environ, expected):
    monkeypatch.setattr(hooks.observer, "pooled", hooks.Pooled("pool", 1, 2, [4], 2))
    workers = tuple(f"{host}:{port}" for port, host in enumerate(hosts.split(), 1))
    assert [list(devices.share(Cluster(workers, r), 5, environ).gpus) for r in range(4)] == expected
