"""examples/mnist/spot/startup.sh, under a real systemd. The clouds' commands are stand-ins."""

import contextlib
import os
import pwd
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, events
from mnist_runs import AWKWARD, EXAMPLE, wait_for

from resilient import testing

pytestmark = pytest.mark.clusters

HOSTILE = f"{AWKWARD} %n ${{USER}} \\ \nUNIT\n$(touch /etc/ran)"
LEAVES = {
    "google": "gcloud --quiet compute instance-groups managed delete-instances mnist "
    "--zone=us-central1-a --instances=vm",
    "ec2": "aws autoscaling terminate-instance-in-auto-scaling-group --instance-id=i-123 "
    "--should-decrement-desired-capacity",
}


@pytest.fixture(autouse=True)
def control_groups():
    mounts = [each for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2"]
    if not (mounts and os.access(mounts[0].mountpoint, os.W_OK)):
        pytest.skip("systemd needs a control group of its own")


class VM(contextlib.AbstractContextManager):
    def __init__(self, name="vm", more="", **settings):
        """Edits the settings, as a user would."""
        self.folder = Path(name).absolute()
        (self.folder / "bin").mkdir(parents=True)
        (self.folder / "log").touch()
        for program, body in {
            "gcloud": 'echo gcloud "$@"',
            "aws": 'echo aws "$@"',
            "cloud-init": '[ "$*" = "query instance_id" ] && echo i-123',
            "sleep": '[ "$1" = 3600 ] && echo "an hour passes" || exec /bin/sleep "$1"',
        }.items():
            (self.folder / "bin" / program).write_text(f"#!/bin/sh\n{body}\n")
            (self.folder / "bin" / program).chmod(0o755)
        lines = []
        settings = {"user": "root", "folder": "/"} | settings
        for line in (EXAMPLE / "spot/startup.sh").read_text().splitlines():
            if (key := line.partition("=")[0]) in settings:
                line = f"{key}={shlex.quote(str(settings.pop(key)))}"
            lines.append(more if line == "# End of the settings." else line)
        assert not settings
        self.script = self.folder / "startup.sh"
        self.script.write_text("\n".join(lines) + "\n")
        self.script.chmod(0o755)
        self.boot(self.script)

    def boot(self, *script):
        self._process = subprocess.Popen([ROOT / "tests/clusters/vm.sh", self.folder, *script])

    def shut_down(self):
        self._process.terminate()
        self._process.wait(180)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def await_words(self, words, times=1):
        wait_for(lambda: self.log.count(words) >= times or self._process.poll() is not None)
        assert self.log.count(words) >= times

    def __exit__(self, *details):
        self.shut_down()
        print(self.log)


def launching(*command):
    return f"launch=({shlex.join(map(str, command))})"


def image():
    """The repository after `make install`, wherever this environment is."""
    Path("image").mkdir()
    Path("image/.venv").symlink_to(sys.prefix)
    Path("image/examples").symlink_to(EXAMPLE.parent)
    return Path("image").absolute()


def test_a_shutdown_reaches_only_the_launcher_and_waits_and_a_reboot_joins_again():
    launcher = """
        trap 'sleep 0.5; kill $! && echo saved; exit 143' TERM
        sleep 1000 & echo training; wait
    """
    with VM(more=launching("sh", "-c", launcher), cloud="ec2") as vm:
        vm.await_words("training")
        vm.shut_down()
        vm.boot()  # as on EC2, without the script
        vm.await_words("training", 2)
        vm.shut_down()
        vm.boot(vm.script)  # as on Google
        vm.await_words("training", 3)
    assert vm.log.split() == ["training", "saved"] * 3


@pytest.mark.parametrize("cloud, code", [("google", 0), ("ec2", 1), ("none", 3)])
def test_the_launcher_is_started_again_until_the_run_has_ended_and_the_vm_then_leaves(cloud, code):
    launcher = f"""
        echo start
        mkdir /run/noticed 2>/dev/null && exit 143
        mkdir /run/troubled 2>/dev/null && exit 75
        mkdir /run/killed 2>/dev/null && kill -KILL $$
        exit {code}
    """
    last = LEAVES.get(cloud, "This VM stays, and costs money, until you delete its group.")
    with VM(more=launching("sh", "-c", launcher), cloud=cloud) as vm:
        vm.await_words(last)
    wait = ["an hour passes"] * (cloud == "ec2")
    ended = f"The launcher ended with code {code}."
    assert vm.log.splitlines() == [*["start"] * 4, ended, *wait, last]


def test_settings_stay_text_and_the_launcher_runs_as_the_user():
    show = 'printf "<%s>" "$(id -u)" "$PWD" "$NOTE" "$@"'
    more = f'launch=(sh -c {shlex.quote(show)} "${{launch[@]}}"); environment=("NOTE=$pool")'
    texts = dict.fromkeys(["pool", "directory", "group"], HOSTILE)
    with VM(more=more, user="nobody", folder="/usr", cloud="google", **texts) as vm:
        vm.await_words("--instances=vm")
    uid = pwd.getpwnam("nobody").pw_uid
    assert vm.log.startswith(f"<{uid}></usr><{HOSTILE}><run><--pool={HOSTILE}>")
    assert f"<--directory={HOSTILE}>" in vm.log and f"delete-instances {HOSTILE} --zone" in vm.log
    assert not (vm.folder / "etc/ran").exists()


@pytest.mark.parametrize("setting", ["user", "folder", "cloud", "minutes_after_failure"])
def test_a_bad_setting_is_named_and_installs_nothing(setting, capfd):
    with VM(**{setting: HOSTILE}) as vm:
        vm._process.wait(180)
    assert any(
        line.startswith("startup.sh: ") and setting in line
        for line in capfd.readouterr().err.splitlines()
    )
    assert not os.listdir(vm.folder / "system") and not os.listdir(vm.folder / "etc")


def test_the_launcher_and_the_script_take_the_arguments():
    with VM(more="launch+=(--only_check_args)", folder=image(), pool=Path.cwd() / "pool") as vm:
        vm.await_words("The launcher ended")
    assert "This is host 127.0.0.1:" in vm.log and "ended with code 0" in vm.log


@pytest.mark.extra
def test_vms_train_into_a_bucket_through_a_shutdown(bucket):
    url, credentials = bucket
    pairs = shlex.join(f"{name}={value}" for name, value in credentials.items())
    settings = {"pool": f"{url}-pool", "directory": url, "folder": image(), "cloud": "ec2"}
    more = f"environment=({pairs}); launch+=(--epochs=4)"
    with VM("first", more, **settings) as first, VM("second", more, **settings) as second:
        wait_for(lambda: events("train", url))
        first.shut_down()
        assert wait_for(lambda: events("exit", url))[0]["reason"] == "preempted"
        first.boot()
        for vm in (first, second):
            vm.await_words(LEAVES["ec2"])
            assert "ended with code 0" in vm.log
    with VM("late", more, **settings) as late:
        late.await_words(LEAVES["ec2"])
    assert "Training on" not in late.log
    assert [event["step"] for event in events("restore", url)] == [events("exit", url)[0]["step"]]
    run = testing.run(EXAMPLE / "train.py", ["--epochs=4"], workers=4, directory="undisturbed")
    assert run.exit_code == 0 and testing.differences(url, "undisturbed") == []
