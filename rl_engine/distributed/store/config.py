"""Settings of a trainer that is fed through a database."""

from dataclasses import dataclass, fields

from rl_engine import secrets
from rl_engine.distributed.store.connection import DEFAULT_NAME, check_name, kind_of
from rl_engine.errors import UserError
from rl_engine.settings import MayChange, Settings


@dataclass(frozen=True, kw_only=True)
class StoreConfig(Settings):
    """Learns from what `rl-engine sample` sends through a database, and steps no env itself."""

    store: MayChange[str | None] = None
    """A redis:// or mongodb:// URL, with any password and TLS options. No password is saved."""
    run_name: MayChange[str] = DEFAULT_NAME
    """The run's name in the database. Its samplers give the same name."""
    backlog: MayChange[int] = 10_000
    """The most trajectories in the database. The trainer saves a checkpoint to make room."""
    backlog_mb: MayChange[float] = 256.0
    """The trainer also saves one when the trajectories that it has read take this many MiB."""
    max_waiting: MayChange[int] = 8
    """Samplers wait while this many trajectories are unread, or a third of the backlog."""
    publish_every: MayChange[int | None] = None
    """Trajectories between new weights; by default 1, or more if that takes a tenth of the time."""
    connect_seconds: MayChange[float] = 10.0
    """How long to try to reach the database at first. Later outages are waited out."""

    def __post_init__(self) -> None:
        if self.store is not None:
            if not isinstance(self.store, str):  # the usual message would quote it
                raise UserError(f"--store must be a URL, got a {type(self.store).__name__}")
            object.__setattr__(self, "store", secrets.conceal_url(self.store))
            kind_of(self.store)
        super().__post_init__()
        check_name(self.run_name)
        self._at_least(3, "backlog")
        self._at_least(1, "max_waiting", "publish_every")
        self._at_least(0, "connect_seconds")
        self._above(0, "backlog_mb")
        for field in fields(self) if self.store is None else ():
            if getattr(self, field.name) != field.default:
                flag = "--" + field.name.replace("_", "-")
                raise UserError(f"{flag} applies only with --store, the URL of a database")

    @property
    def _waiting_limit(self) -> int:
        return min(self.max_waiting, self.backlog // 3)
