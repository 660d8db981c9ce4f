"""Where warnings of an interruption come from. No TensorFlow."""
