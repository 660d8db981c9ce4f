"""What a pool stores, what launchers say to each other, and a `Member`'s events and effects."""

import enum

from msgspec import Struct


class Host(Struct, frozen=True, array_like=True):
    """One launcher, from its start to its exit."""

    address: str  # host:port. A launcher that is started again usually has the same.
    token: str


class Epoch(Struct, frozen=True):
    number: int = 0
    author: str = ""  # a host's token, by which it knows its own epoch
    hosts: tuple[Host, ...] = ()  # the head, and then those that may take its place
    trains: bool = False  # whether they are a group, or only wait to form one
    code: int | None = None  # The run has ended, and every launcher exits with this.
    news: str = ""  # why the epoch before it is over
    last_group: int = 0  # the number of the last epoch that trains
    groups: int = 0  # how many there have been
    strikes: dict[str, int] = {}  # by address, how often in a row a host has failed
    fruitless: int = 0  # groups in a row that ended by themselves with no new step saved
    furthest: int = 0  # the highest step saved

    @property
    def head(self) -> Host | None:
        return self.hosts[0] if self.hosts else None


class Result(Struct, frozen=True):
    """How one host's workers have ended."""

    finished: bool = False
    error: int = 0  # an exit code that a restart won't mend
    crashed: bool = False  # The first to end died of a signal, or was frozen.
    missed: int | None = None  # the place of a host whose workers they found out of reach
    progress: bool = False  # whether they saved a new step
    step: int = 0  # the highest that they saved or restored


class Phase(enum.Enum):
    PREPARING = "preparing"  # imports TensorFlow
    IDLE = "idle"
    STARTING = "starting"  # has workers, which have taken no step yet
    TRAINING = "training"


class Status(Struct, frozen=True, tag=True):
    """To the head, at every change and as a sign of life. Each replaces all before it."""

    host: Host
    epoch: int = 0  # the newest that it knows
    phase: Phase = Phase.PREPARING
    hears_head: bool = False
    leaving: bool = False
    group: int = 0  # the last epoch in which it was to run workers
    trained_in: int = 0  # the last in which they took a step
    result: Result | None = None  # of `group`

    @property
    def has_workers(self) -> bool:
        return self.phase in (Phase.STARTING, Phase.TRAINING)


class Word(Struct, frozen=True, tag=True):
    """From the head, as a sign of life."""

    host: Host
    epoch: Epoch | None = None  # for a host that knows only an older one
    number: int = 0  # the epoch that the rest is about
    present: int = 0  # the hosts that report to it, and itself
    called_off: bool = False  # Some host's workers have ended early.
    waiting: str = ""  # what the pool waits for, in words


Message = Status | Word


# Events. A message that arrives is one too.


class Tick(Struct):
    pass


class Gone(Struct):
    """Nothing listens at the address any more, or no launcher of this pool."""

    address: str


class Seen(Struct):
    """The answer to a `Look` or a `Create`."""

    job: "Look | Create"
    epoch: Epoch | None = None  # the newest, if it is news
    beat: str = ""  # changes with each beat of a head
    failure: str = ""  # why the storage did not answer


class Ready(Struct):
    """TensorFlow is imported."""


class Trained(Struct):
    """This host's workers have taken their first step."""


class Ended(Struct):
    result: Result


class Leaving(Struct):
    """This host has had a notice, and will start no more workers."""


Event = Message | Tick | Gone | Seen | Ready | Trained | Ended | Leaving


# Effects


class Send(Struct):
    address: str
    message: Message


class Look(Struct):
    """Looks in the pool for a later epoch."""

    after: int
    beat: bool = False  # whether to show there that this head lives


class Create(Struct):
    epoch: Epoch


class Start(Struct):
    """Starts this host's workers."""

    epoch: Epoch
    place: int  # in its list of hosts


class Pause(Struct):
    """Has all workers of the group save and exit."""


class CallOff(Struct):
    """The group is over, so this host's workers must not wait for their peers."""

    lost: int | None = None  # the place of a host that is out of reach, if one is


class Say(Struct):
    text: str


class Exit(Struct):
    ended: Epoch | None = None  # the run's last, unless this host only leaves
    failure: str = ""  # of the storage, if that is why it leaves


Effect = Send | Look | Create | Start | Pause | CallOff | Say | Exit
