"""TensorFlow: the strategy, and state as arrays."""
