"""The soak's runs in a pool, whose hosts leave, die, freeze, are cut off and return.

The seed fixes a run's script, flags and faults. Which host leads is up to the machine.
"""

import contextlib
import random
import time

from storage import machines
from storage.fleet import Fleet

from resilient import testing

FAULTS_IN_A_RUN = 6
LAST_STEP = 300  # after which a fault might come too late for the script's 400 steps
KINDS = {
    "notice": 3,
    "killed": 3,
    "killed, and another in the restart": 2,
    "all killed": 1,
    "vanished": 2,
    "a worker killed": 1,
    "frozen": 2,
    "frozen for 1 to 7 s": 2,
    "cut off": 2,
    "cut off for 1 to 7 s": 2,
    "cut from the other hosts": 2,
}


def strike(fleet, kind, rng, group):
    """Gives the machines that have lost their launchers. Any other fault is over by then."""
    victim, *others = rng.sample(group, len(group))
    moment = rng.random()
    match kind:
        case "notice":
            fleet.notice(victim)
            fleet.await_exit(143, victim)
        case "killed" | "vanished":
            if kind == "vanished":
                victim.cut_off()
            fleet.kill(victim)
        case "killed, and another in the restart":
            fleet.kill(victim)
            time.sleep(3 * moment)
            fleet.kill(others[0])
            fleet.await_training(*others[1:])
            return [victim, others[0]]
        case "all killed":
            fleet.kill(*group)
            return group
        case "a worker killed":
            before = fleet.steps()[-1].process
            victim.workers()[0].kill()
            fleet.wait_until(lambda: fleet.steps()[-1].process != before, "the workers restart")
            return []
        case _:
            if "frozen" in kind:
                victim.freeze()
            elif "cut off" in kind:
                victim.cut_off()
            else:
                fleet.network.split([victim])
            if kind.endswith("7 s"):  # about as long as it takes to miss a host
                time.sleep(1 + 6 * moment)
            else:
                fleet.await_training(*others)
            victim.wake()
            fleet.network.heal()
            return []
    fleet.await_training(*others)
    fleet.network.heal()
    return [victim]


def disturb(fleet, rng, hosts, lost):
    group = fleet.await_training(*[fleet.start() for _ in range(hosts)])
    for _ in range(FAULTS_IN_A_RUN):
        [kind] = rng.choices(list(KINDS), KINDS.values())
        time.sleep(2 * rng.random())
        if fleet.steps()[-1].number > LAST_STEP:
            break
        since = time.time()
        gone = strike(fleet, kind, rng, group)
        group = [machine for machine in group if machine not in gone]
        for machine in gone:
            # Half come back at their address, but none that would soon be kept out there.
            returns = rng.random() < 0.5 and fleet.strikes(machine) < 2
            group.append(fleet.start(machine if returns else None))
        group = fleet.await_training(*group)
        lost[kind].append(fleet.steps_redone(since))
    fleet.finish()


def soak(seed, scratch, lost):
    rng = random.Random(seed)
    adapter, source = rng.choice(["loop", "loop", "keras"]), rng.choice(["indexed", "streamed"])
    hosts, workers = rng.choice([(3, 3), (3, 3), (3, 4), (4, 4)])
    options = {
        "rescue": rng.choice([True, "every_step"]),
        "save_every_steps": rng.choice([None, 9]),
        "grace_period": rng.choice([0, 5]),
    }
    flags = f"--max_hosts={hosts}", f"--total_workers={workers}"
    reference, folder = scratch / f"calm-{adapter}-{source}-{workers}", scratch / str(seed)
    folder.mkdir()
    with machines.network(folder) as network:
        fleet = Fleet(network, *flags, adapter=adapter, input=source, **options)
        try:
            disturb(fleet, rng, hosts, lost)
            fleet.assert_one_group_at_a_time()
            if not reference.exists():
                reference.mkdir()
                with contextlib.chdir(reference):
                    fleet.undisturbed(workers)
            different = testing.differences(fleet.directory, reference / "calm")
            different = [n for n in different if not n.startswith(fleet.METRICS)]
            assert not different, f"these differ from the undisturbed run: {different}"
        except Exception:
            print(network.output)
            raise
    return f"{adapter}, {source}, {workers} workers on {hosts} hosts"
