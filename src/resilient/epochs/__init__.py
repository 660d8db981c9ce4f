"""`Loop.epochs` and `Loop.batches`. Nothing here is public."""
