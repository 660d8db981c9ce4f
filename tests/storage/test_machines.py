"""Pools of real launchers, each on a machine of its own, with the pool and the run on MinIO."""

import contextlib
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from storage import machines
from storage.fleet import Fleet

import resilient
from resilient import testing

GRACE = 8


@contextlib.contextmanager
def fleet_of(*flags, **switches):
    with machines.network(".") as network:
        fleet = Fleet(network, *flags, **switches)
        try:
            yield fleet
            fleet.assert_one_group_at_a_time()
        except BaseException:
            print(network.output)
            raise


def split(fleet, few, most):
    """Cuts the network between the hosts, while all still reach the bucket."""
    said = [machine.output.count("No answer from the pool's head") for machine in few]
    fleet.network.split(few)
    fleet.await_training(*most)
    starts = fleet.events("start")
    # By the time that they say this, they would have taken over a pool with no live head.
    for machine, before in zip(few, said, strict=True):
        fleet.wait_until(
            lambda m=machine, n=before: m.output.count("No answer from the pool's head") > n,
            f"{machine} misses the head",
        )
    fleet.await_training(*most)
    assert fleet.events("start") == starts and starts[-1]["hosts"] == len(most)
    fleet.network.heal()
    return fleet.await_training(*few, *most)


def freeze(fleet, victim, *others):
    victim.freeze()
    fleet.await_training(*others)
    victim.wake()
    return fleet.await_training(victim, *others)


def cut_off(fleet, victim, *others):
    victim.cut_off()
    fleet.await_training(*others)
    fleet.network.heal()
    return fleet.await_training(victim, *others)


def kill(fleet, victim, *others):
    fleet.kill(victim)
    return fleet.await_training(*others)


def notice(fleet, victim, *others):
    sent = time.time()
    fleet.notice(victim)
    fleet.await_exit(143, victim)
    group = fleet.await_training(*others)
    first, *_, last = [save for save in fleet.events("save") if save["time"] > sent]
    assert first["step"] < last["step"] == fleet.events("restore")[-1]["step"]
    assert fleet.steps_redone(sent) == 0
    return group


def replace_all(fleet, group, count):
    """With no survivor to rescue the run, new machines go on from the last save."""
    for machine in group:
        machine.freeze()  # so that none sees another die
    fleet.kill(*group)
    saved = fleet.events("save")[-1]["step"]
    group = fleet.await_training(*[fleet.start() for _ in range(count)])
    assert fleet.events("restore")[-1]["step"] >= saved > 0
    return group


def last_first(group):
    return group[::-1]


def every_kind_of_loss():
    switches = {"adapter": "loop", "input": "streamed", "grace_period": GRACE}
    with fleet_of("--max_hosts=3", "--total_workers=3", **switches) as fleet:
        group = fleet.await_training(*[fleet.start() for _ in range(3)])
        group = split(fleet, group[:1], group[1:])
        group = cut_off(fleet, *group)
        group = freeze(fleet, group[1], group[0], group[2])
        group = notice(fleet, *last_first(group))
        group = kill(fleet, *group)
        replace_all(fleet, group, 1)
        fleet.finish()
        assert testing.differences(fleet.directory, fleet.undisturbed(3)) == []


def the_other_roles_under_keras():
    """Each fault strikes the leader's host if it struck a follower above, and the reverse."""
    switches = {"adapter": "keras", "input": "streamed", "grace_period": GRACE}
    with fleet_of("--min_hosts=2", "--max_hosts=4", "--total_workers=4", **switches) as fleet:
        group = fleet.await_training(*[fleet.start() for _ in range(4)])
        group = split(fleet, group[-1:], group[:-1])
        group = freeze(fleet, *group)
        group = cut_off(fleet, group[1], group[0], *group[2:])
        group = notice(fleet, *group)
        group = kill(fleet, *last_first(group))
        replace_all(fleet, group, 2)
        fleet.finish()
        different = testing.differences(fleet.directory, fleet.undisturbed(4))
        assert [name for name in different if not name.startswith(fleet.METRICS)] == []


def a_group_that_follows_its_hosts():
    """With --workers, and a cut that leaves both sides enough hosts to train."""
    switches = {"adapter": "loop", "input": "indexed", "dropout": 0}
    with fleet_of("--min_hosts=2", "--max_hosts=5", "--workers=1", **switches) as fleet:
        group = fleet.await_training(*[fleet.start() for _ in range(5)])
        group = split(fleet, group[:2], group[2:])
        kill(fleet, *group)
        fleet.finish()
        assert {3, 4, 5} <= {event["workers"] for event in fleet.events("start")}
        ours, calm = resilient.load(fleet.directory), resilient.load(fleet.undisturbed(1))
        assert ours.keys() == calm.keys()
        for name in (name for name in calm if name.endswith(("kernel", "bias"))):
            np.testing.assert_allclose(ours[name], calm[name], atol=1e-4)


@pytest.mark.storage
@pytest.mark.parametrize(
    "scenario",
    [
        every_kind_of_loss,
        pytest.param(the_other_roles_under_keras, marks=pytest.mark.extra),
        pytest.param(a_group_that_follows_its_hosts, marks=pytest.mark.extra),
    ],
)
def test_a_pool(scenario):
    code = f"from storage import test_machines; test_machines.{scenario.__name__}()"
    path = os.pathsep.join([str(machines.ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    command = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    command += ["sh", "-ec", 'ip link set lo up; "$@"; exit', "sh", sys.executable, "-c", code]
    subprocess.run(command, check=True, timeout=900, env={**os.environ, "PYTHONPATH": path})
