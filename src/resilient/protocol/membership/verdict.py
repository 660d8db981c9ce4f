"""What it means that all of a group's workers have ended."""

from collections.abc import Sequence
from typing import NamedTuple

from resilient.protocol import limits
from resilient.protocol.membership.records import Epoch, Host, Result, Status
from resilient.protocol.membership.view import named


class Verdict(NamedTuple):
    news: str = ""
    code: int | None = None  # if the run is over
    failed: Sequence[Host] = ()
    out_at_once: bool = False
    fruitless: int = 0
    furthest: int = 0


def judge(epoch: Epoch, reports: list[Status], needed: int, *, paused: bool) -> Verdict:
    """`reports` are those of all its hosts, in the order in which they came. With the spares that
    wait, `needed` of these hosts would make a group."""
    results = {status.host: status.result or Result() for status in reports}
    furthest = max(epoch.furthest, *(result.step for result in results.values()))
    progress = furthest > epoch.furthest or any(result.progress for result in results.values())
    verdict = Verdict(fruitless=0 if progress else epoch.fruitless, furthest=furthest)
    if all(result.finished for result in results.values()):
        return verdict._replace(news="The run has finished.", code=0)
    if leaving := [status.host for status in reports if status.leaving]:
        # An error may come of the shutdown. A bug will show again.
        return verdict._replace(news=f"A notice has taken {named(leaving)}.")
    # A broken machine must not end a run that has worked without it.
    new = [status.host for status in reports if not status.trained_in]
    if len(new) == len(reports) or any(status.trained_in == epoch.number for status in reports):
        new = []
    suspects = new if len(reports) - len(new) >= needed else []  # We can try without them.
    if erring := [host for host, result in results.items() if result.error]:
        code = results[erring[0]].error
        if failed := erring if set(erring) <= set(new) else suspects:
            news = f"With the new {named(failed)}, the script failed with code {code}."
            return verdict._replace(news=news, failed=failed, out_at_once=True)
        news = f"The script failed with code {code}, first on {named(erring[:1])}."
        return verdict._replace(news=news, code=code)
    failed, news = _blame(epoch, results, suspects)
    verdict = verdict._replace(news=news, failed=failed if len(failed) < len(reports) else ())
    if progress or (set(failed) <= set(new) if failed else paused):
        return verdict
    if epoch.fruitless < limits.FRUITLESS_RESTARTS:
        return verdict._replace(fruitless=epoch.fruitless + 1)
    why = f"Giving up: {limits.FRUITLESS_RESTARTS} restarts in a row saved no new step. {news}"
    return verdict._replace(news=why.strip(), code=1)


def _blame(
    epoch: Epoch, results: dict[Host, Result], suspects: list[Host]
) -> tuple[list[Host], str]:
    """The hosts by whose fault workers have asked for a restart, and how."""
    if crashed := [host for host, result in results.items() if result.crashed]:
        return crashed, f"A worker died on {named(crashed)}."
    if suspects:
        return suspects, f"With the new {named(suspects)}, the workers took no step."
    places = {result.missed for result in results.values()}
    if missed := [host for place, host in enumerate(epoch.hosts) if place in places]:
        return missed, f"The workers of {named(missed)} were out of their peers' reach."
    return [], ""
