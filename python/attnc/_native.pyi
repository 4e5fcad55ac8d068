"""The compiled part of the package, from python/native."""

from typing import Any, TypedDict

class Error(ValueError): ...

class _Option(TypedDict):
    name: str
    keyword: str  # empty if Python does not take it
    flag: str
    commands: list[str]
    values: str
    help: str
    page: str
    selects_kernel: bool

OPTIONS: tuple[_Option, ...]
DTYPES: dict[str, int]

class Call:
    """An attnc_call, with every array that it points to. One thread at a time may use it."""

    address: int
    """Of the attnc_call."""
    kernel: Any
    """The `_kernel.Kernel` that serves it."""
    stream: int
    geometry: bytes
    """Equal for two calls only if their kernel, stream, shapes and numbers are."""
    may_keep_plan: bool
    """Whether its plan follows from its geometry, and the `keep_plan` option allows reuse."""
    mask_inputs: dict[str, Any]
    """The arrays, as the caller gave them, on whose contents a plan depends."""
    cache_addresses: tuple[int, int]
    """Those of K and of the page table, or 0 without one."""

    def may_read(self, address: int, count: int, /) -> bool:
        """Whether those bytes reach into the range of any array that the call has so far."""

    def write_in(self, out: Any, is_apart: bool, /) -> bool:
        """Whether kernels can write the output there, in which case `allocate_results` gives it.

        Unless the caller knows that it overlaps nothing, that must also be plain to see.
        """

    def work_in(self, address: int, count: int, /) -> None:
        """Makes those bytes the workspace. `launch` refuses too few."""

    def sizes(self) -> tuple[int, int, int, int]:
        """The head sizes of Q and V before padding, and the most queries and keys in a sequence."""

    def add_forward_results(self, out: Any, lse: Any, /) -> None: ...
    def add_gradients_of_results(self, dout: Any, dlse: Any, /) -> None:
        """Makes this a call of the backward pass. `dlse` may be None."""

    def add_tangents(self, dq: Any, dk: Any, dv: Any, learned: dict[str, Any], /) -> None:
        """Makes this a call for tangents."""

    def add_statistics(
        self, lse: Any, pool_q: int, pool_kv: int, results: dict[str, Any], /
    ) -> None:
        """Makes this a call for statistics. `results` has arrays by the fields of attnc_call."""

    def allocate_results(self, with_lse: bool, in_f64: bool, /) -> dict[str, Any]:
        """Gives "out" and "lse". With `_options.MAX_SCORES`, that has a last dimension of 2."""

    def allocate_tangents(self, in_f64: bool, /) -> dict[str, Any]:
        """Gives "out", "lse", "dout" and "dlse"."""

    def allocate_gradients(
        self,
        learned: tuple[str, ...],
        places: dict[str, Any] | None,
        in_f64: bool,
        rounded: tuple[str, ...],
        /,
    ) -> dict[str, Any]:
        """Gives "dq", "dk" and "dv", unless `places` has an array for one, and each "grad.NAME"."""

    def plan_bytes(self) -> int: ...
    def workspace_bytes(self) -> int: ...
    def fill_plan(self, address: int | None, /) -> tuple[bytes, Any]:
        """Gives the call a new plan. Returns the attnc_plan, and the array that holds it.

        With an `address`, the plan goes there, and there is no such array.
        """

    def use_plan(self, plan: bytes, /) -> bool:
        """Whether the plan fits, in which case the call takes it. It follows all other inputs."""

    def launch(self, spare_address: int, spare_bytes: int, /) -> None:
        """The workspace is the spare memory if it fits there, and is otherwise allocated."""

def prepare(
    program: Any,
    arrays: Any,
    q: Any,
    k: Any,
    v: Any,
    arguments: dict[str, Any],
    learned: tuple[str, ...] | None,
    /,
) -> Call:
    """Checks a call, and chooses its kernel from those of a `_kernel.Program`.

    What kernels cannot read in place goes through the methods of `arrays`, an `_arrays.Arrays`.
    `learned` is None for a call without gradients.
    """

def check_options(arguments: dict[str, Any], /) -> None:
    """Refuses wrong options, but looks at no array."""

def greatest_demand(q: Any, k: Any, v: Any, arguments: dict[str, Any], /) -> int:
    """2 if any is of a subclass of a type that is read through DLPack, else 1 if any requires a
    gradient, else 0."""

def compile(source: bytes, file_name: bytes, variant: Any, /) -> int:
    """The address of an attnc_output, which the caller must free."""

def write_cache(arrays: Any, write: tuple[Any, ...], module_for: Any, /) -> None:
    """Launches a `_write_call.Write`. `module_for` takes the GPU, the architecture, the dtypes of
    k, the cache and q or 0, and whether each token has a scale."""

def read_through_dlpack(kind: type, /) -> None:
    """Lets calls read tensors of exactly that type through DLPack's C exchange API."""
