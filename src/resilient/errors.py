"""The ways in which a run ends early."""

RESTART_CODE = 143


class ResilientError(Exception):
    """The root of this package's errors. A restart won't help; the message has the remedy."""


class ConfigError(ResilientError, ValueError):
    """An option, the state or the environment can't be used."""


class CheckpointError(ResilientError):
    """A checkpoint can't be written, or can't be restored."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files aren't what was written. An older checkpoint may still be good."""


class RefusedError(CheckpointError):
    """The storage refuses a call, and would again: it is full, say, or we have no permission."""


class InexactError(ResilientError):
    """The run may not end as an undisturbed one would, and `on_inexact` is "stop"."""


class WorkerError(ResilientError):
    """Another worker, or one of our background threads, met an error."""


class PeerLostError(ResilientError):
    """A worker is dead or out of reach. It always ends as `Preempted`."""


class OutageError(ResilientError):
    """The storage has kept failing, or has not answered, for as long as we could wait."""


class Preempted(SystemExit):
    """Raised to leave the program with the restart code, once the state is safe."""
