"""Decisions, with no input, output or clock: tests can drive them in any order."""
