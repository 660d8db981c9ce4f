"""Real launchers that find each other through a folder."""

import signal

import pytest
from helpers import events
from pools import SWITCHES, Pool

from resilient import testing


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
