"""A group of hosts that shrinks and grows. `protocol/membership` makes its decisions."""
