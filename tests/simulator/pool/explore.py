"""Seeded runs of a pool, what each must keep to, and what a pool's traffic comes to."""

import collections
import random

from resilient.protocol import limits
from simulator.checks import Violation
from simulator.pool.workers import RESTART
from simulator.pool.world import KINDS, Fault, World

CALM = 15.0  # By then the first group trains.
_SETTLED = 90.0  # after the last fault has ended, unless a host is kept out


def draw(seed):
    rng = random.Random(seed)
    hosts = rng.choice([1, 2, 3, 3, 4, 5, 8])
    least = rng.randint(1, hosts)
    faults, time = [], rng.choice([CALM, CALM, 0])
    for _ in range(rng.choice([0, 1, 1, 2, 3, 4])):
        time += rng.random() * rng.choice([0.3, 2, 6, 20])
        victims = tuple(
            rng.choice([0, 1, rng.randrange(8)]) for _ in range(rng.choice([1, 1, 2, 3]))
        )
        faults.append(Fault(rng.choice(KINDS), time + 1, victims, rng.choice([1, 4, 6, 20, 45])))
    return World(hosts, least, rng.randint(least, hosts + 2), faults, seed=seed), faults


def check(world, faults):
    """Raises `Violation`, with all that happened."""
    try:
        _check(world, faults)
    except Exception as error:
        story = "\n".join(f"{time:9.3f} {who}: {what!s:.300}" for time, who, what in world.trace)
        raise Violation(f"{story}\nFrom {world.least} to {world.most} hosts: {error!r}") from error
    return world


def _check(world, faults):
    run, kinds = world.run, {fault.kind for fault in faults}
    world.until(max([CALM, *(f.time + max(f.seconds, 30 * (f.kind == "notice")) for f in faults)]))
    world.tear_next = False

    def has_ended():
        return any(each.exit and each.exit.ended for each in world.launchers)

    def is_full():
        sound = [
            each for each in world.live if each.flaw not in ("crashing", "broken", "unreachable")
        ]
        group = run.training
        if group and group.parts[0].launcher.flaw == "unreachable":
            return True  # It came first, and nothing shows that it is the one to blame.
        return has_ended() or (group and len(group.parts) >= min(len(sound), world.most))

    def settle(seconds, condition):
        for _ in range(int(seconds)):
            if condition():
                return True
            world.until(world.now + 1)

    patience = _SETTLED + 4 * limits.KEPT_OUT * (len(faults) > 2 or bool(_FLAWS & kinds))
    if not settle(patience, is_full):
        raise Violation("the group is never whole again")
    if kinds <= {"notice", "newcomer"} and run.rescues and len(faults) < 2:
        raise Violation("a notice or a newcomer cost steps")
    if not faults and len(run.groups) > 1:
        raise Violation("hosts that came together were not taken together")
    if len(faults) == 1 and faults[0].time > CALM:
        _check_one_fault(world)
    run.may_finish = True
    if not settle(patience, lambda: not world.live and has_ended()):
        raise Violation(f"{world.live} never end")
    world.add()
    world.until(world.now + limits.VISIBLE + 10)
    codes = {each.exit.ended.code for each in world.launchers if each.exit and each.exit.ended}
    if world.live or len(codes) != 1:
        raise Violation(f"the launchers end with {codes}, and {world.live} not at all")
    expected = {0} if run.finished else {7} if run.has_bug else set()
    # A flawed host that is in the first group, or that the group can't do without, ends the run.
    if _FLAWS & kinds and (len(faults) > 1 or faults[0].time < CALM or len(faults[0].victims) > 1):
        expected |= {1, 3}
    if not codes <= expected | ({7} if run.has_bug else set()):
        raise Violation(f"the run ends with {codes}")


_FLAWS = {"crashing newcomer", "broken newcomer", "unreachable newcomer", "unreachable workers"}


def _check_one_fault(world):
    [(fault, time, victims)], run = world.fired, world.run
    first, *later = run.trained
    hit = [each for each in victims if each.host in first.epoch.hosts]
    left = world.hosts - len(victims)
    if fault.kind in ("outage", "outage for one") and len(run.groups) > 1:
        raise Violation("an outage has stopped a group that trained")
    if fault.kind == "newcomer" and len(later) > 1:
        raise Violation("hosts that came together were not taken together")
    meanwhile = [group for group in later if group.formed < time + fault.seconds]
    if fault.kind in ("crash", "freeze", "cut", "split", "deafness"):
        if meanwhile and not hit:
            raise Violation("the loss of a spare has stopped the group")
        if len(meanwhile) > 1 and fault.seconds >= 20:
            raise Violation("groups keep replacing each other")
    survivors = len(first.epoch.hosts) - len(hit)
    lasting = fault.kind in ("freeze", "crash") or fault.seconds >= 20
    if hit and survivors > len(hit) and left >= world.least and survivors >= world.least:
        limit = {"crash": 5, "freeze": 10, "pause": 10, "cut": 10, "split": 10}.get(fault.kind)
        back = later and later[0].began < time + (limit or 0) + RESTART
        if limit and lasting and not (back and len(later[0].parts) >= survivors):
            raise Violation("the survivors did not train on in time")


def seeds(numbers):
    """Gives how often each kind of fault has fired."""
    fired = collections.Counter()
    for seed in numbers:
        try:
            world = check(*draw(seed))
        except Violation as violation:
            raise Violation(f"{violation}\nPool seed {seed}") from None
        fired.update(fault.kind for fault, _, _ in world.fired)
    return fired


# Each has its faults, from the number of hosts.
EVENTS = {
    "nothing happens": lambda hosts: [],
    "a host dies": lambda hosts: [Fault("crash", 0, (hosts // 2,), 1e6)],
    "the head dies": lambda hosts: [Fault("crash", 0, (0,), 1e6)],
    "the first half vanishes": lambda hosts: [Fault("cut", 0, tuple(range(hosts // 2)), 1e6)],
    "all are replaced": lambda hosts: [Fault("crash of all", 0, (0,), 0)],
}


def traffic(hosts):
    """For the start, and for each of `EVENTS`: what the 20 s from then on cost."""
    found = {}
    for name, faults in [("all start", None), *EVENTS.items()]:
        world = World(hosts, hosts // 2, hosts, seed=hosts)
        if faults:
            world.until(CALM)
            for fault in faults(hosts):
                world.inject(fault)
        began, messages, requests = world.now, len(world.messages), len(world.requests)
        world.until(began + 20)
        assert world.run.training, name
        made = world.requests[requests:]
        by_second = collections.Counter((kind, int(time)) for time, kind, _ in made)
        found[name] = {
            "messages": len(world.messages) - messages,
            "requests": len(made),
            **{
                f"{kind}s a second": max([0, *(n for (k, _), n in by_second.items() if k == kind)])
                for kind in ("read", "write")
            },
            "groups": sum(group.formed > began for group in world.run.groups.values()),
            "seconds": max(world.run.training.formed - began, 0),
        }
    return found
