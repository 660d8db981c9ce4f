"""Machines that share only a network and a bucket, for the tests, the soak and the benchmarks.

The caller is root in a network namespace with just loopback. It gets MinIO and a bridge, whose
other ends are all in namespaces made here, so nothing can reach the outside.
"""

import contextlib
import itertools
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from . import servers

ROOT = Path(__file__).resolve().parents[2]
HUB = "10.77.0.254"
_NOBODY = "02:00:00:00:00:00"  # a hardware address


class Step(NamedTuple):
    time: float  # of its end
    number: int
    process: tuple[Path, int]


def _shell(commands, *prefix):
    subprocess.run([*prefix, "sh", "-ec", commands], check=True)


@contextlib.contextmanager
def network(folder):
    """Also puts the bucket's address and keys in this process's environment."""
    with servers.minio(folder, host="") as port:
        os.environ.update(servers.s3_environment(port))
        _shell(f"""
            ip link add hub address 02:00:00:00:00:fe type bridge
            ip address add {HUB}/24 dev hub; ip link set hub up
        """)
        made = Network(Path(folder).resolve(), servers.s3_environment(port, HUB))
        try:
            yield made
        finally:
            for machine in made.machines:
                machine.close()
            _shell("ip link delete hub")


class Network:
    def __init__(self, folder, environment):
        self.machines = []
        self._folder, self._environment = folder, environment

    def add(self):
        """A machine with an address that none has had."""
        self.machines.append(Machine(len(self.machines) + 1, self._folder, self._environment))
        return self.machines[-1]

    def split(self, side):
        """Drops all packets between these machines and the others. All still reach the bucket."""
        rest = [machine for machine in self.machines if machine not in side]
        for pair in itertools.product(side, rest):
            for one, other in (pair, pair[::-1]):
                one.shell(f"ip neighbour replace {other.address} lladdr {_NOBODY} dev eth0")

    def heal(self):
        for machine in self.machines:
            machine.shell("ip neighbour flush dev eth0 nud all")
            _shell(f"ip link set {machine.port} master hub")

    def steps(self):
        """All steps of worker 0, in order. A script writes "pid step time" to its `steps-0`."""
        return sorted(
            Step(float(when), int(number), (path, int(pid)))
            for path in self._folder.glob("machine-*/work/steps-0")
            for pid, number, when in map(str.split, path.read_text().split("\n")[:-1])
        )

    @property
    def output(self):
        logs = sorted(self._folder.glob("machine-*/log"))
        return "".join(f"--- {log.parent.name}\n{log.read_text()}" for log in logs)


class Machine:
    def __init__(self, number, folder, environment):
        self.address, self.port = f"10.77.0.{number}", f"port{number}"
        self._name, self._parent, self._environment = f"machine-{number}", folder, environment
        self._boots, self._process = 0, None
        # This holds the namespace, so that a machine with no launcher still refuses connections.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; read _"], **pipes)
        self._holder.stdout.readline()
        self._enter = ["nsenter", f"--net=/proc/{self._holder.pid}/ns/net"]
        _shell(f"""
            ip link add {self.port} type veth peer name eth0 netns {self._holder.pid}
            ip link set {self.port} master hub up
        """)
        self.shell(f"""
            ip link set lo up; ip address add {self.address}/24 dev eth0; ip link set eth0 up
            ip route add default via {HUB}
        """)

    def __repr__(self):
        return self._name

    def shell(self, commands):
        _shell(commands, *self._enter)

    def boot(self, *arguments):
        """Starts `resilient run`, with its own host name, processes, /tmp and working folder."""
        self._boots += 1
        folder = self._parent / f"{self._name}-boot-{self._boots}"
        self.folder, self._log = folder / "work", folder / "log"
        self.folder.mkdir(parents=True)
        (folder / "tmp").mkdir()
        # The checkout or the environment may lie in /tmp.
        kept = {str(p.relative_to("/tmp")): p for p in (Path(sys.prefix), ROOT) if _in_tmp(p)}
        set_up = [f"hostname {self._name}", "mount -t tmpfs none tmp"]
        for name, path in {**kept, "work": "work"}.items():
            source, target = shlex.quote(str(path)), shlex.quote(f"tmp/{name}")
            set_up.append(f"mkdir -p {target}; mount --rbind {source} {target}")
        set_up += ["mount --rbind tmp /tmp", "cd /tmp/work", '"$@"', "exit"]
        command = [*self._enter, "setpriv", "--pdeathsig=KILL", "unshare", "--uts", "--pid"]
        command += ["--mount-proc", "--kill-child", "sh", "-ec", "\n".join(set_up), "sh"]
        command += [sys.executable, "-m", "resilient", "run", *arguments]
        env = os.environ | self._environment | {"RESILIENT_CLOUD": "none", "TMPDIR": "/tmp"}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
        return self

    @property
    def output(self):
        return self._log.read_text()

    @property
    def code(self):
        return self._process.poll()

    def _family(self):
        """The namespace's first process, the launcher, and then its descendants."""
        return psutil.Process(self._process.pid).children(recursive=True)

    def workers(self):
        _, launcher, *rest = self._family()
        return [process for process in rest if process.ppid() != launcher.pid]

    def notice(self):
        self._family()[1].terminate()

    def kill(self):
        """Ends all of its processes at once. Their connections are reset, unless it is cut off."""
        while self.code is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                for first in self._family()[:1]:
                    first.kill()
            time.sleep(0.01)

    def freeze(self):
        for _ in range(2):  # One may have forked meanwhile.
            self._signal(signal.SIGSTOP)

    def wake(self):
        self._signal(signal.SIGCONT)

    def _signal(self, number):
        for process in reversed(self._family()[1:]):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def cut_off(self):
        """From everything, the bucket too, and with no sign of it on either side."""
        _shell(f"ip link set {self.port} nomaster")

    def close(self):
        if self._process:
            self.kill()
        _shell(f"ip link delete {self.port}")
        self._holder.communicate()


def _in_tmp(path):
    return path.is_relative_to("/tmp")
