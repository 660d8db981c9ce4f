"""Checks that a pool of a fixed size, which promises the same bits, runs on like machines."""

from collections.abc import Sequence

from resilient import inexact
from resilient.engine.engine import Engine
from resilient.log import listing, log
from resilient.protocol.messages import Names
from resilient.runtime import pool, strategy


def compare(engine: Engine, earlier: Sequence[str]) -> list[str]:
    """Gives the kinds of machine in this group. `earlier` has those that saved the checkpoint."""
    if len(pool.sizes()) != 1:
        return []
    kinds = sorted(each.names[0] for each in engine.share(Names([strategy.machine()])))
    if len(known := sorted({*kinds, *earlier})) > 1:
        log.warning("The workers of this run compute with:%s", listing(known))
        inexact.report(  # The same words each time, so that `status` lists them once.
            inexact.Reason.OTHER_HARDWARE,
            "THIS RUN MAY NOT BE EXACT: its workers don't always compute on like machines, so they "
            "may round differently as hosts come and go. Use one kind of machine. With unequal "
            "numbers of cores, set TF_NUM_INTRAOP_THREADS to one number on all. NCCL orders its "
            'sums by how the GPUs are connected, which communication="ring" doesn\'t.',
        )
    return kinds
