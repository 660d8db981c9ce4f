"""Distributed input that resumes exactly. Put the iterator in the loop's `state`."""

from resilient.data._indexed import indexed

__all__ = ["indexed"]
