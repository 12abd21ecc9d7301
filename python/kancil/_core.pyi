from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any

from numpy.typing import NDArray

def onednn_version() -> str: ...
def isa() -> str: ...
def has_native_bf16() -> bool: ...
def has_amx() -> bool: ...
def bf16_speed() -> float: ...
def set_memory_limits(proc: str, limits: Sequence[tuple[int, str, Sequence[str]]], /) -> None: ...
def available_memory() -> int: ...
def openmp_cpus() -> list[int]: ...
def set_seats(seats: Sequence[Sequence[int]], /) -> None: ...

class Device:
    threads: int
    def __init__(self, threads: int, bf16: bool, onednn_only: bool, capacity: int, /) -> None: ...
    def cache_info(self) -> tuple[int, int, int, int]: ...
    def pool_usage(self) -> tuple[int, int]: ...
    def clear_cache(self) -> None: ...
    def trim(self) -> None: ...

class Setting:
    def __init__(
        self,
        holder: object,
        name: str,
        value: object,
        given: object,
        end: Callable[[bool], None] | None,
        /,
    ) -> None: ...
    def __enter__(self) -> Any: ...
    def __exit__(self, *failure: object) -> None: ...

class Storage(Enum):
    float32 = ...
    int8 = ...
    uint8 = ...
    bfloat16 = ...
    int32 = ...

class Layout:
    shape: tuple[int, ...]
    bytes: int
    name: str
    storage: Storage
    gaps: bool
    strides: list[int] | None
    def __init__(
        self,
        shape: Sequence[int],
        integer: bool = False,
        name: str = "plain",
        device: Device | None = None,
    ) -> None: ...
    def with_strides(self, strides: Sequence[int], /) -> Layout: ...
    def settled(self) -> Layout: ...
    def stored_as(self, storage: Storage, /) -> Layout: ...
    def flattened(self) -> Layout: ...
    def widened(self) -> Layout: ...

class Array:
    layout: Layout
    def share(self) -> Array: ...
    def arrange(self, device: Device, layout: Layout, /) -> Array: ...

class Term:
    def __init__(
        self,
        function: str,
        gradient: bool,
        a: float,
        b: float,
        left: int,
        right: int,
        output: int,
        shares: int,
        /,
    ) -> None: ...

class Expression:
    def __init__(self, operands: int, extras: int, terms: Sequence[Term], /) -> None: ...

class Request:
    takes_strides: bool
    def __init__(
        self, name: str, attributes: Mapping[str, object], outputs: Sequence[Layout], /
    ) -> None: ...
    def wishing(self, outputs: Sequence[Layout], /) -> Request: ...

class Role:
    batched: Role
    shared: Role
    summed: Role

class PerSample(Kernel):
    roles: list[Role]

class Kernel:
    implementation: str
    inputs: list[Layout]
    outputs: list[Layout]
    is_view: bool
    has_epilogue: bool
    may_overwrite: list[tuple[int, int]]
    weight_transform: Kernel | None
    scratch: int
    flops: float
    tasks: int
    slices: int
    fallible: bool
    def __init__(
        self, host_inputs: Sequence[Layout], host_outputs: Sequence[Layout], /
    ) -> None: ...

class Step:
    def __init__(
        self,
        device: Device,
        kernel: Kernel,
        inputs: Sequence[tuple[int, int]],
        outputs: Sequence[tuple[int, int]],
        scratch: int,
        /,
    ) -> None: ...

class Pause:
    step: int

class Program:
    def __init__(
        self,
        device: Device,
        steps: Sequence[Step],
        arena: int,
        externals: Sequence[Layout],
        written: Sequence[bool],
        results: Sequence[Layout],
        /,
    ) -> None: ...
    def replay(
        self,
        externals: Sequence[Array | None],
        host: Callable[[int, list[Array]], list[Array]],
        timed: bool,
        pause: Pause | None,
        /,
    ) -> tuple[list[Array], list[float]]: ...

Timings = list[tuple[Kernel, float, float]]

def upload(device: Device, source: NDArray[Any], /) -> Array: ...
def lend(device: Device, array: Array, /) -> NDArray[Any]: ...
def identical(device: Device, a: Array, b: Array) -> bool: ...
def holds(device: Device, array: Array, other: NDArray[Any], /) -> bool: ...
def download(device: Device, array: Array, /) -> NDArray[Any]: ...
def prepare(device: Device, op: Request, inputs: Sequence[Layout], /) -> Kernel: ...
def reorder(device: Device, source: Layout, target: Layout, /) -> Kernel: ...
def views(
    op: Request, whole: Layout, parts: Sequence[Sequence[int]], /
) -> list[tuple[Layout, int]] | None: ...
def viewed(op: Request, whole: Sequence[int], part: Layout, /) -> Layout | None: ...
def per_sample(
    single: Device, threads: int, op: Request, inputs: Sequence[Layout], roles: Sequence[Role], /
) -> PerSample | None: ...
def chain_samples(
    device: Device,
    links: Sequence[tuple[Kernel, Sequence[int]]],
    inputs: int,
    outputs: int,
    may_overwrite: Sequence[tuple[int, int]],
    /,
) -> Kernel: ...
def chain(
    device: Device,
    links: Sequence[tuple[Kernel, Sequence[int]]],
    inputs: int,
    outputs: int,
    may_overwrite: Sequence[tuple[int, int]],
    /,
) -> Kernel: ...
def execute(
    device: Device, op: Request, inputs: Sequence[Array | None], timings: Timings | None, /
) -> list[Array]: ...
def update(
    calls: Sequence[tuple[Device, Request, Sequence[Array], Timings | None]], undo: list[Any], /
) -> None: ...
