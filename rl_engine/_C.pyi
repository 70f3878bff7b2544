import numpy as np

def isa() -> str: ...
def available_isas() -> list[str]: ...
def cpu_traits() -> list[str]: ...
def gpu() -> str: ...
def compiler() -> str: ...

class Bound:
    def __init__(self, address: int, /) -> None: ...
    def call(self) -> None: ...

class EnvBatch:
    def __init__(
        self,
        task: str,
        arrays: dict[str, np.ndarray],
        size: int,
        step_limit: int,
        frame_skip: int,
        option: float,
        /,
    ) -> None: ...
    def step(self, actions: int, /) -> int: ...
    def begin(self) -> None: ...

class ObservationScaler:
    def __init__(
        self, arrays: dict[str, np.ndarray], rows: int, width: int, clip: float, /
    ) -> None: ...
    def run(self, current: int, following: int, learn: bool, counted: int, /) -> None: ...

class RewardScaler:
    def __init__(
        self, arrays: dict[str, np.ndarray], rows: int, gamma: float, clip: float, /
    ) -> None: ...
    def run(self, rewards: int, starts: int, learn: bool, counted: int, /) -> None: ...

class ReplayRing:
    def __init__(
        self,
        arrays: dict[str, np.ndarray],
        lanes: int,
        rows: int,
        history: int,
        waits: bool,
        terminated: int,
        truncated: int,
        starts: int,
        valid: int,
        /,
    ) -> None: ...
    def column(
        self,
        array: np.ndarray,
        kind: int,
        pieces: int,
        piece_bytes: int,
        source: int,
        next_source: int,
        /,
    ) -> None: ...
    def add(self, steps: int, addresses: list[int], /) -> int: ...
    def changed(self) -> np.ndarray: ...
    def draw(self, random: np.ndarray, slots: np.ndarray, /) -> bool: ...

class ReplayReader:
    def __init__(
        self,
        ring: ReplayRing,
        arrays: dict[str, np.ndarray],
        n: int,
        n_step: int,
        heads: int,
        width: int,
        /,
    ) -> None: ...
    def output(self, column: int, now: np.ndarray, following: np.ndarray | None, /) -> None: ...
    def read(self, slots: np.ndarray, limits: np.ndarray | None, /) -> bool: ...

class SumTree:
    def __init__(self, arrays: dict[str, np.ndarray], size: int, /) -> None: ...
    def update(self, indices: np.ndarray, priorities: np.ndarray, /) -> None: ...
    def find(self, masses: np.ndarray, indices: np.ndarray, /) -> None: ...

class ReplayPriorities:
    def __init__(
        self,
        ring: ReplayRing,
        tree: SumTree,
        arrays: dict[str, np.ndarray],
        alpha: float,
        eps: float,
        low: float,
        high: float,
        /,
    ) -> None: ...
    def draw(
        self, beta: float, slots: np.ndarray, stamps: np.ndarray, weights: np.ndarray, /
    ) -> None: ...
    def update(self, stamps: int, errors: int, n: int, /) -> bool: ...
    def refresh(self, slots: np.ndarray, /) -> None: ...
