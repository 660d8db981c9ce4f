"""Real launchers that find each other through a folder."""

import asyncio
import contextlib
import dataclasses
import datetime
import itertools
import json
import re
import resource
import signal
import socket
import stat
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import TOY, assert_refused, events, wait_until
from pools import BARE, SWITCHES, Pool, bare, exit_with

from resilient import hooks, testing
from resilient.cluster.network import port_of
from resilient.errors import ConfigError
from resilient.launch.pool import ports
from resilient.launch.pool.links import Links
from resilient.launch.pool.plan import Plan
from resilient.notices import sources
from resilient.protocol.membership.records import Epoch, Host, Word
from resilient.protocol.messages import Recurs
from resilient.store.attempt import Attempt
from resilient.store.run import resolve
from resilient.testing._run import Harness


def head_first(*launchers):
    return sorted(launchers, key=lambda launcher: not launcher.leads)


@pytest.mark.long
def test_the_same_bits_however_hosts_come_and_go(undisturbed):
    with Pool("--max_hosts=2", "--total_workers=3") as pool:
        hosts = pool.start(), pool.start()
        pool.await_training(2)
        head, other = head_first(*hosts)
        head.terminate()
        assert head.wait() == 143
        pool.await_training(1)
        assert events("restore")[-1]["step"] == events("exit")[-1]["step"]
        third = pool.start()
        pool.await_training(2)
        other.signal_all(signal.SIGKILL)
        pool.await_training(1)
        pool.finish(third)
        assert pool.start().wait() == 0
    assert testing.differences("run", undisturbed(3, steps=SWITCHES["steps"])) == []


@pytest.mark.long
def test_spares_step_in_and_too_few_wait(undisturbed):
    with Pool("--min_hosts=2", "--max_hosts=2") as pool:
        hosts = [pool.start() for _ in range(3)]
        pool.await_training(2)
        wait_until(lambda: any("as a spare" in host.output for host in hosts))
        [spare] = [host for host in hosts if "as a spare" in host.output]
        head, other = head_first(*(host for host in hosts if host is not spare))
        other.signal_all(signal.SIGSTOP)
        pool.await_training(2)
        assert f"Lost host {other.address}" in head.output
        spare.send_signal(signal.SIGINT)
        assert spare.wait() == 130
        head.await_words("Waiting for 1 more of the 2 hosts of --min_hosts.")
        assert events("save")[-1]["step"] == events("exit")[-1]["step"]
        other.signal_all(signal.SIGCONT)
        pool.await_training(2)
        pool.finish(head, other)
    assert testing.differences("run", undisturbed(2, steps=SWITCHES["steps"])) == []


@pytest.mark.extra
def test_a_broken_newcomer_is_kept_out_and_the_run_goes_on(script):
    broken = script("""
        import runpy
        resilient.init()
        open(os.environ.get("DATA", __file__))
        runpy.run_path(os.environ["TOY"])
    """)
    with Pool("--max_hosts=2", "--total_workers=2", script=broken) as pool:
        sound = pool.start(env={"TOY": str(TOY)})
        pool.await_training(1)
        newcomer = pool.start(env={"TOY": str(TOY), "DATA": "missing"})
        sound.await_words(f"Host {newcomer.address} keeps failing, and is kept out for 60 s.")
        pool.await_training(1)
        assert "FileNotFoundError" in newcomer.output
        pool.finish(sound, newcomer)


@pytest.mark.long
def test_a_host_whose_worker_keeps_dying_is_kept_out_and_named():
    with Pool("--min_hosts=2", "--max_hosts=2", "--workers=2", script=bare()) as pool:
        head = pool.start()
        head.await_words("Waiting for 1 more")
        failing = pool.start(env={"CRASH": "yes"})
        head.await_words(f"of --min_hosts. Kept out: host {failing.address}.")
        assert head.output.count(f"A worker died on host {failing.address}.") == 3
        assert head.output.count("keeps failing") == 1
        sound = pool.start()
        sound.await_words("started with")
        exit_with(0)
        assert [host.wait() for host in pool.launchers] == [0] * 3


def test_launchers_on_one_machine_get_blocks_of_their_own(monkeypatch):
    monkeypatch.setenv("RESILIENT_PORT", "26000")
    taken = [ports.listen(host, 1) for host in ("127.0.0.11", "127.0.0.12", "localhost")]
    for _, sockets in taken:
        for each in sockets:
            each.close()
    assert len({port_of(address) for address, _ in taken}) == 3


@pytest.mark.long
def test_a_port_that_another_program_takes_does_not_end_the_run():
    with Pool("--max_hosts=1", script=bare()) as pool:
        host = pool.start()
        host.await_words("started with")
        [following] = ports.of_workers(host.address, 1, 1, turn=2)
        with socket.create_server(("127.0.0.1", port_of(following))):
            host.workers()[0].kill()
            host.await_words("Another program has taken port")
            exit_with(0)
            assert host.wait() == 0


def test_a_time_limit_counts_from_the_launch_and_is_each_hosts_own(monkeypatch):
    pooled = Plan(1, 2).pooled("pool", 1, 2)._replace(launched=time.monotonic() - 3600)
    monkeypatch.setattr(hooks.observer, "pooled", pooled)
    slurm = {"SLURM_JOB_ID": "7", "PATH": ".", "RESILIENT_CLOUD": "none"}
    Path("squeue").touch(0o700)
    found = sources.to_poll([datetime.timedelta(hours=1)], slurm)
    assert [(each.recurs, each.leader_only) for each in found] == [(Recurs.ON_HOST, False)] * 2
    assert found[1].ask() <= 0


@pytest.mark.extra
def test_a_host_leaves_alone_at_the_end_of_its_slurm_job():
    with Pool("--max_hosts=2", "--total_workers=2") as pool:
        staying = pool.start()
        pool.await_training(1)
        ending = pool.start(env={"SLURM_JOB_END_TIME": "1"})
        assert ending.wait() == 143 and "Slurm's time limit on worker 1" in staying.output
        pool.finish(staying)


@pytest.mark.extra
def test_a_script_that_exits_with_0_after_a_notice_has_not_finished(script):
    catching = script("""
        import runpy
        try:
            runpy.run_path(os.environ["TOY"])
        except resilient.Preempted:
            sys.exit(0)
    """)
    with Pool("--max_hosts=1", script=catching) as pool:
        host = pool.start(env={"TOY": str(TOY)})
        pool.await_training(1)
        host.workers()[0].terminate()
        pool.await_training(1)
        pool.finish(host)
    assert events("exit")[-1]["step"] == SWITCHES["steps"]


class Hosts(Harness):
    """A group of the pool `name`, in which each worker has a folder of its own for imports."""

    def request(self, rank, plain):
        request = super().request(rank, plain)
        pooled = Plan(1, 2, total_workers=2).pooled(self.name, 1, 2)
        pooled = pooled._replace(groups=2, in_bucket=True)
        env = request.env | {"HOST": self.folders[rank]}
        return dataclasses.replace(request, pooled=pooled, env=env)


@pytest.mark.long
def test_code_and_data_that_come_after_init_are_compared_too(script):
    path = script("""
        resilient.init()
        sys.path.insert(0, os.path.abspath(os.environ["HOST"]))
        import own
        data = resilient.data.indexed(np.load(os.environ["HOST"] + "/data.npy"), 4)
        with resilient.Loop("run", {"data": data}) as loop:
            for _ in loop.steps(loop.step + 1):
                next(data)
    """)
    for folder, rate, last in [("old", 1, 9), ("new", 2, 9), ("stale", 1, 0)]:
        Path(folder).mkdir()
        Path(folder, "own.py").write_text(f"RATE = {rate}")
        np.save(f"{folder}/data.npy", [*range(999), last])

    def run(name, *folders):
        hosts = Hosts([str(path)], 2)
        hosts.name, hosts.folders = name, folders
        hosts.plan((), None, cold=False, timeout=120, on_step=None)
        return hosts.finish(restart=False)

    assert_refused(run("first", "old", "new"), "not the same on all hosts", "  own")
    first = run("first", "old", "old")
    assert first.exit_code == 0
    assert "so the run starts from step 0" in first.output and "is a folder" in first.output
    assert_refused(run("first", "new", "new"), "not the same on all hosts", "  own")
    second = run("second", "new", "new")
    assert second.exit_code == 0 and "step 0" not in second.output and events("inexact") == []
    assert run("third", "old", "stale").exit_code == 0
    assert [event["reason"] for event in events("inexact")] == ["other_input"]


@pytest.mark.parametrize("code", [7, pytest.param(0, marks=pytest.mark.extra)])
def test_all_end_with_the_runs_code(code):
    with Pool("--min_hosts=2", "--max_hosts=2", script=bare()) as pool:
        hosts = [pool.start() for _ in range(3)]
        wait_until(lambda: any("as a spare" in host.output for host in hosts))
        exit_with(code)
        assert [host.wait() for host in hosts] == [code] * 3
        latecomer = pool.start()
        assert latecomer.wait() == code and "use a new --pool" in latecomer.output
        assert sum(host.output.count("started with") for host in pool.launchers) == 2


@pytest.mark.long
def test_a_host_that_differs_is_refused_with_the_difference():
    Path("late.py").write_text("RATE = 1")
    with Pool("--max_hosts=2", script=bare()) as pool:
        first = pool.start()
        first.await_words("started with")

        def assert_differs(difference, *flags, **changes):
            host = pool.start(*flags, **changes)
            assert host.wait() == 1 and re.search(difference, host.output), host.output

        assert_differs(r"the arguments: .*301.* here, but .*300.* in the pool", steps=301)
        assert_differs("--workers: 2 here, but 1 in the pool", "--workers=2")
        other = bare("other")
        Path("other/own.py").write_text("RATE = 2")
        assert_differs(r"the module own: checksum \w+ here, but", script=other)
        Path(other).write_text(BARE + "\n")
        assert_differs(r"the script: checksum \w+ here, but", script=other)
        Path("keras-3.0.dist-info").mkdir()
        Path("keras-3.0.dist-info/METADATA").write_text("Name: keras\nVersion: 3.0")
        assert_differs(r"keras: 3.0 here, but 3.\d+")  # `python -m` looks in this folder first.
        assert first.output.count("started with") == 1

        # A restart would read the edited files, of which one is imported after `init()`.
        Path("own.py").write_text("RATE = 30")
        Path("late.py").write_text("RATE = 30")
        first.workers()[0].kill()
        assert first.wait() == 1 and re.search(r"have changed.*\n.*own.py\n.*late.py", first.output)


def test_a_script_that_fails_at_once_leaves_the_pool_unused():
    Path("typo.py").write_text("import nothing_of_this_name")
    with Pool("--max_hosts=2", script="typo.py") as pool:
        host = pool.start()
        assert host.wait() == 1
    assert "ModuleNotFoundError" in host.output and "has not joined" in host.output
    assert not Path("pool").exists()


@pytest.mark.long
def test_trouble_on_one_host_has_a_code_of_its_own():
    with Pool("--max_hosts=2", script=bare()) as pool:
        sound = pool.start()
        sound.await_words("started with")
        other = bare("other")
        Path("other/own.py").unlink()
        broken = pool.start(script=other)
        assert broken.wait() == 75 and "ModuleNotFoundError" in broken.output
        exit_with(0)
        assert sound.wait() == 0 and sound.output.count("started with") == 1


def test_only_who_has_the_secret_is_heard():
    async def say_the_run_is_over(secret, address):
        links = Links(secret, lambda event: None)
        links.send(address, Word(Host("127.0.0.1:1", "stranger"), Epoch(99, code=42)))
        await links.flush()
        await asyncio.sleep(0.5)

    with Pool("--max_hosts=1", script=bare()) as pool:
        host = pool.start()
        host.await_words("started with")
        assert stat.S_IMODE(Path("pool").stat().st_mode) == 0o700
        for noise in (b"GET / HTTP/1.1\r\n\r\n" * 9, bytes(36), b"\xff" * 36):
            with socket.create_connection(("127.0.0.1", port_of(host.address)), 60) as stranger:
                stranger.sendall(noise)
                with contextlib.suppress(ConnectionResetError):
                    assert len(stranger.makefile("rb").read()) == 16  # a challenge, and the end
        with contextlib.ExitStack() as crowd:
            files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(files, 2048), most))
            address = "127.0.0.1", port_of(host.address)
            for _ in range(1200):
                assert crowd.enter_context(socket.create_connection(address, 60)).recv(16)
            assert psutil.Process(host.pid).num_fds() < 1100
        asyncio.run(say_the_run_is_over("a guess", host.address))
        assert host.poll() is None and host.output.count("started with") == 1
        secret = json.loads(Path("pool/pool.json").read_text())["secret"]
        asyncio.run(say_the_run_is_over(secret, host.address))
        assert host.wait() == 42 and secret not in host.output


def test_a_later_group_takes_the_run_from_an_earlier_and_never_the_reverse(monkeypatch):
    def begin(pool, epoch):
        monkeypatch.setattr(hooks.observer, "pooled", Plan(1, 2).pooled(pool, epoch, 1))
        return Attempt.begin(resolve("run"))

    earlier, later = begin("ours", 2), begin("ours", 4)
    assert later.is_current() and not earlier.is_current()
    with pytest.raises(ConfigError, match="Another job is training"):
        begin("another", 9)
    later.lease.release(5)
    with pytest.raises(ConfigError, match="later group"):
        begin("ours", 3)
    earlier.lease.release(5)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--max_hosts=2", "Give --pool too"),
        ("--pool=p", "Give --max_hosts"),
        ("--pool= --max_hosts=2", "can't be empty"),
        ("--pool=p --max_hosts=2 --min_hosts=3", "no less than the first"),
        ("--pool=p --max_hosts=2 --workers=1 --total_workers=2", "not both"),
        ("--pool=p --max_hosts=4 --min_hosts=3 --total_workers=2", "can't be dealt"),
        ("--pool=p --max_hosts=2 --hosts=a,b", "Leave out --hosts"),
        ("--pool=p --max_hosts=2 --address=127.0.0.1:9", "takes no port"),
        ("--pool=p --max_hosts=2 --address=0.0.0.0", "names no host"),
        ("--pool=ftp://p --max_hosts=2", "unknown scheme"),
        ("--pool=bare.py --max_hosts=2", "the pool"),
    ],
)
def test_bad_flags(flags, words):
    command = [sys.executable, "-m", "resilient", "run", *flags.split(), bare()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and words in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("total", [1, 4, 7, 49, 50, 512])
def test_workers_are_dealt_evenly_and_get_fresh_ports_in_their_block(total):
    plan = Plan(1, 9, total_workers=total)
    for hosts in range(1, plan.most_hosts + 1):
        counts = plan.deal(hosts)
        assert sum(counts) == total and 1 <= min(counts) >= max(counts) - 1
    groups = [{*map(port_of, ports.of_workers("h:1000", total, total, n))} for n in range(200)]
    for group, following in itertools.pairwise(groups):
        assert len(group) == total and not group & following
        assert 1000 < min(group) <= max(group) < 1000 + ports.block_size(total)
