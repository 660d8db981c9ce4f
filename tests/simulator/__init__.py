"""Many production `Worker`s and the store's commit code, on a scripted network, store and clock.

A run is a function of its seed. docs/architecture.md says what this covers, and what it doesn't.
"""
