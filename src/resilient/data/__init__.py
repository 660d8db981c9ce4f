"""Distributed input that resumes exactly. Put the iterator in the loop's `state`."""

from resilient.data._indexed import indexed
from resilient.data._streamed import streamed

__all__ = ["indexed", "streamed"]
