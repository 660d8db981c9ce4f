"""A pool in each kind of bucket, with launchers on loopback."""

import signal

import pytest
from helpers import wait_until
from pools import Pool, bare, exit_with


@pytest.mark.storage
def test_the_head_is_replaced(server, url):
    with Pool("--max_hosts=2", script=bare(), url=url) as pool:
        head = pool.start()
        head.await_words("started with")
        other = pool.start()
        other.await_words("to take this host in")
        head.signal_all(signal.SIGKILL)
        other.await_words("started with")
        beats = len(server.requests)
        wait_until(lambda: sum(method == "DELETE" for method, _ in server.requests[beats:]) > 1)
        exit_with(5)
        assert other.wait() == pool.start().wait() == 5
    assert "Trying again" not in other.output
    throttled = getattr(server, "throttled", [])  # of all tests so far
    assert not [
        name
        for method, name in throttled
        if method == "POST" and name.startswith(url.split("/")[3])
    ]


@pytest.mark.storage
def test_a_server_that_ignores_conditions_is_refused(server, url):
    server.ignores_conditions = True
    with Pool("--max_hosts=2", script=bare(), url=url) as pool:
        host = pool.start()
        assert host.wait() == 1 and "ignores conditional writes" in host.output
