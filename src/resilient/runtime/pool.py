"""What a worker's pool may do to its group. No TensorFlow at import."""

from collections.abc import Sequence

from resilient import hooks
from resilient.errors import ConfigError


def sizes() -> Sequence[int]:
    """The numbers of workers that the group may have. Outside a pool there are none."""
    return hooks.observer.pooled.sizes if hooks.observer.pooled else ()


def may_resize() -> bool:
    return len(sizes()) > 1


def refusal(problem: str, remedy: str = "") -> ConfigError:
    """`problem` ends a sentence that begins with the pool's sizes. `remedy` is a sentence."""
    keep = f"{remedy} Or keep" if remedy else "Keep"
    return ConfigError(
        f"This pool may have from {sizes()[0]} to {sizes()[-1]} workers, but {problem}\n{keep} the "
        "number of workers fixed, with --total_workers N in place of --workers."
    )
