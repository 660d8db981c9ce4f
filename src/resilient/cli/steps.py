"""A step as the commands take it."""

from absl import flags

from resilient.store.choosing import Step


def parse_step(text: str) -> Step:
    try:
        return "best" if text == "best" else int(text)
    except ValueError:
        raise flags.Error(f'A step is a whole number or "best", not {text!r}.') from None
