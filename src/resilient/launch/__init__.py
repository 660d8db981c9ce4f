"""Starts, watches and restarts the workers of one host. No TensorFlow at import."""
