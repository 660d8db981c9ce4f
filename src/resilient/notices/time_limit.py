"""A limit on the life of this process, or in a pool on that of its launcher."""

import time
from datetime import timedelta

from resilient import hooks
from resilient.notices import process
from resilient.notices.polling import Source
from resilient.protocol.messages import Recurs


def source(limit: timedelta) -> Source:
    launched = hooks.observer.pooled and hooks.observer.pooled.launched
    deadline = (launched or time.monotonic() - process.age()) + limit.total_seconds()
    return Source("the time limit", lambda: deadline - time.monotonic(), recurs=Recurs.EVERYWHERE)
