"""Faults put into the code on purpose, to show that the simulator catches them."""

import inspect
import sys
import textwrap


def put_in(edits, monkeypatch):
    """Each edit has a class or module, the name of its function, a text in that, and another."""
    sources = {}
    for owner, name, old, new in edits:
        source = sources.get((owner, name)) or inspect.getsource(getattr(owner, name))
        assert source.count(old) == 1
        sources[owner, name] = source.replace(old, new)
    for (owner, name), source in sources.items():
        made = {}
        exec(textwrap.dedent(source), vars(sys.modules[getattr(owner, name).__module__]), made)
        monkeypatch.setattr(owner, name, made[name])
