"""A limit on the life of this process."""

import time
from datetime import timedelta

from resilient.notices import process
from resilient.notices.polling import Source
from resilient.protocol.messages import Recurs


def source(limit: timedelta) -> Source:
    deadline = time.monotonic() - process.age() + limit.total_seconds()
    return Source("the time limit", lambda: deadline - time.monotonic(), recurs=Recurs.EVERYWHERE)
