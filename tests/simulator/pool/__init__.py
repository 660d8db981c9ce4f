"""Production `Member`s and the pool's store, on a scripted network, storage and clock.

A short model stands in for each launcher's workers.
"""
