"""Threads and I/O that carry out what the protocol decides."""
