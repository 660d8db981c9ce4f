"""A pool's membership under the simulator. See docs/architecture.md."""

import re

import pytest
from simulator.checks import Violation
from simulator.edits import put_in
from simulator.pool import explore
from simulator.pool.explore import CALM
from simulator.pool.world import KINDS, Fault, World

from resilient.protocol import limits
from resilient.protocol.membership import head
from resilient.protocol.membership.head import Head
from resilient.protocol.membership.member import Member

# What Google Cloud Storage allows a new bucket. S3 allows more.
READS_A_SECOND, WRITES_A_SECOND = 5000, 1000


def befall(kind, victims, hosts=5, least=2, most=5, seconds=45, seed=0):
    faults = [Fault(kind, CALM + 1, victims, seconds)]
    return explore.check(World(hosts, least, most, faults, seed=seed), faults)


def sizes(world):
    return [len(group.parts) for group in world.run.trained]


def test_seeds():
    fired = explore.seeds(range(300))
    assert [kind for kind in KINDS if fired[kind] < 8] == []


@pytest.mark.parametrize("victims", [(0,), (1,), (0, 1), (3, 4)])
@pytest.mark.parametrize("kind", ["crash", "freeze", "pause", "cut", "split", "deafness"])
def test_the_larger_side_trains_on_and_takes_the_others_back(kind, victims):
    assert sizes(befall(kind, victims)) == [5, 5 - len(victims), 5]


@pytest.mark.parametrize("kind", ["notice", "crash", "cut"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_spare_steps_in_with_one_restart(kind, victim):
    assert sizes(befall(kind, (victim,), hosts=4, most=3)) == [3, 3]


def test_below_the_least_the_group_waits_and_says_for_what():
    world = befall("crash", (2,), hosts=3, least=3)
    assert sizes(world) == [3, 3]
    for survivor in (each for each in world.launchers[:3] if each.exit):
        assert "Waiting for 1 more of the 3 hosts of --min_hosts." in survivor.said


def test_a_host_that_keeps_failing_is_kept_out_for_ever_longer():
    world = World(2, 1, 3, [Fault("crashing newcomer", CALM)])
    world.until(CALM + 4 * limits.KEPT_OUT)
    named = [text for text in world.launchers[0].said if "keeps failing" in text]
    assert named == [f"Host h2:1 keeps failing, and is kept out for {n} s." for n in (60, 120, 240)]
    assert sum(len(group.epoch.hosts) == 3 for group in world.run.groups.values()) == 5
    assert world.run.training


def test_a_host_that_trains_for_a_while_between_failures_is_not_kept_out():
    faults = [Fault("crash of a worker", (n + 1) * (limits.PROVED + CALM), (1,)) for n in range(5)]
    assert sizes(explore.check(World(2, 1, 2, faults), faults)) == [2] * 6


@pytest.mark.parametrize("kind", ["unreachable newcomer", "unreachable workers"])
@pytest.mark.parametrize("victim", [0, 2])
def test_a_host_whose_workers_are_out_of_reach_is_kept_out(kind, victim):
    world = World(3, 2, 4, [Fault(kind, CALM, (victim,), 1e6)])
    world.until(CALM + limits.KEPT_OUT)
    [hidden] = [each.host for each in world.launchers if each.flaw == "unreachable"]
    assert set(world.run.training.epoch.hosts) == {each.host for each in world.launchers} - {hidden}


def test_a_broken_spare_does_not_end_a_group_of_fixed_size():
    faults = [Fault("broken newcomer", CALM), Fault("crash", CALM + 10, (1,), 30)]
    world = explore.check(World(2, 2, 2, faults), faults)
    assert world.run.finished and sizes(world) == [2, 2]


def test_a_script_that_crashes_everywhere_is_given_up():
    world = World(0, 2, 2)
    hosts = [world.add(flaw="crashing") for _ in range(3)]
    world.until(60)
    assert [each.exit.ended.code for each in hosts] == [1] * 3
    assert len(world.run.groups) == 1 + limits.FRUITLESS_RESTARTS


def test_without_its_storage_a_group_trains_on_but_a_waiting_host_gives_up():
    world = World(2, 1, 2, [Fault("outage", CALM, seconds=1e6), Fault("newcomer", CALM)])
    world.until(2 * limits.STORAGE)
    assert [each.exit and each.exit.failure for each in world.launchers] == [
        None,
        None,
        "no answer",
    ]
    assert len(world.run.groups) == 1


@pytest.mark.parametrize("hosts", [64, pytest.param(512, marks=pytest.mark.long)])
def test_traffic_grows_no_faster_than_the_hosts(hosts):
    few, many = explore.traffic(16), explore.traffic(hosts)
    for event, cost in many.items():
        assert cost["groups"] == (event != "nothing happens")
        assert cost["reads a second"] < READS_A_SECOND and cost["writes a second"] < WRITES_A_SECOND
        for count in ("messages", "requests"):
            assert cost[count] / hosts < 1.25 * few[event][count] / 16, (event, count)
    assert many["nothing happens"]["requests"] < 1.25 * few["nothing happens"]["requests"]


# Each has the fault that shows it, the finding, and the edit that puts it in.
FAULTS = {
    "a head that is cut off from most keeps the pool": (
        ("split", (0,), "did not train on in time"),
        (Head, "_without", "len(cut_off) > len(rest)", "False"),
    ),
    "a host that is cut off is as quick as the head": (
        ("split", (1,), "keep replacing each other"),
        (Member, "_may_take_over", "else limits.SUCCESSION", "else -limits.PING"),
    ),
    "the other side of a cut ignores the head's beats": (
        ("split", (3, 4), "keep replacing each other"),
        (Member, "_see", "seen.beat", "''"),
    ),
    "survivors start before they have saved": (
        ("crash", (1,), "starts workers while it has others"),
        (Head, "_able", "status.phase is Phase.IDLE", "status.phase is not Phase.PREPARING"),
        (Head, "_form", "if any(status.has_workers", "if False and any(status.has_workers"),
    ),
    "each newcomer gets a restart of its own": (
        ("newcomer", (0, 1, 2), "not taken together"),
        (Head, "_are_all_here", "len(newcomers) >= room", "True"),
    ),
    "a broken newcomer ends the run": (
        ("broken newcomer", (0,), "the run ends with .3"),
        (head, "judge", "if len(new) == len(reports) or", "if True or"),
    ),
    "new hosts wait for ever for a lost head": (
        ("crash of all", (0,), "never whole again"),
        (Member, "_may_take_over", "vacant and", "False and"),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_simulator_catches(fault, monkeypatch):
    (kind, victims, finding), *edits = FAULTS[fault]

    def try_some_seeds():
        for seed in range(8):
            befall(kind, victims, most=8, seed=seed)

    try_some_seeds()
    put_in(edits, monkeypatch)
    with pytest.raises(Violation) as caught:
        try_some_seeds()
    assert re.search(finding, str(caught.value).splitlines()[-1])
