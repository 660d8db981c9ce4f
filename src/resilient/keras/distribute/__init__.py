"""Makes Keras 3 train under a MultiWorkerMirroredStrategy as it does on one worker."""
