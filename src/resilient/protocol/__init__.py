"""Every decision, with no thread, I/O or clock. `worker.Worker` is the way in."""
