"""Every name that attnc takes from PyTorch although PyTorch keeps it private.

A new release of PyTorch may move any of them, and this is then the one file to change. A test holds
the rest of the package to that. Until then a name that is gone gives way to slower public means, or
to an object whose use raises an error. No import fails.
"""

import functools
import inspect
import operator
import pkgutil
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch.autograd import forward_ad

from attnc._native import Error


class _Missing:
    """Stands for a name that is gone."""

    def __init__(self, path: str, feature: str) -> None:
        self.message = (
            f"attnc cannot {feature} with PyTorch {torch.__version__}, which has no {path};"
            " install a newer attnc or an older PyTorch"
        )

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Error(self.message)

    __call__ = __iter__ = __getitem__ = __instancecheck__ = refuse

    def __mro_entries__(self, _: Any) -> tuple[type, ...]:
        """A class may derive from it, so that its module imports. `refusal_without` guards it."""
        return ()


class _Name(NamedTuple):
    path: str
    """module:attribute"""
    otherwise: str | Callable[..., Any]
    """What attnc cannot do without it, or a function that serves in its place."""


def _is_any_autocast_enabled() -> bool:
    return bool(torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"))


def _may_be_in_transform() -> bool:
    """The caller then looks at each tensor. In a graph, the operator does."""
    return not torch.compiler.is_dynamo_compiling()


def _empty_strided(device: str, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


_TRACE = "trace a mask or score function"
_DECOMPOSE = "trace an operation that PyTorch must decompose"
_DUALS = "look for forward-mode tangents"
_CUSTOM_OP = "trace a custom op"
_COMPILE = "capture a mask or score function under torch.compile"
_CONTEXT_PARALLEL = "torch.distributed.tensor.experimental._context_parallel._attention"
_NESTED, _IN_CONTEXT = "take a nested tensor", "join PyTorch's context parallelism"
_FLEX, _VARIABLES = "torch.nn.attention.flex_attention", "torch._dynamo.variables"

_NAMES = {
    # ---- The state of a call. Dynamo knows these functions by their identity. ----
    # The function itself, which `context_parallel()` replaces in torch.nn.functional.
    "SDPA": _Name("torch._C._nn:scaled_dot_product_attention", "call PyTorch's own attention"),
    "is_any_autocast_enabled": _Name("torch._C:_is_any_autocast_enabled", _is_any_autocast_enabled),
    # A call that may be inside a mode goes through the operator, which is always right.
    "count_dispatch_modes": _Name("torch._C:_len_torch_dispatch_stack", lambda: 1),
    "is_jit_tracing": _Name("torch._C:_is_tracing", getattr(torch.jit, "is_tracing", bool)),
    "in_functorch": _Name("torch._C:_are_functorch_transforms_active", _may_be_in_transform),
    "is_functorch_wrapped": _Name(
        "torch._C._functorch:is_functorch_wrapped_tensor", "run inside a torch.func transform"
    ),
    "dynamo_callback": _Name("torch._C._dynamo.eval_frame:get_eval_frame_callback", _DUALS),
    "is_batched": _Name("torch._C._functorch:is_batchedtensor", _DUALS),
    # A batch that goes unnoticed has no memory to read, which is an error.
    "is_batched_gradient": _Name("torch._C._functorch:is_legacy_batchedtensor", lambda _: False),
    "below_autograd": _Name("torch._C:_AutoDispatchBelowAutograd", "run as a PyTorch operator"),
    "version_of": _Name(
        "torch._C:TensorBase._version.__get__", "notice writes to a mask's or score's tensors"
    ),
    # ---- Quicker forms of public functions. A build without CUDA lacks some. ----
    "empty_on_cpu": _Name(
        "torch._C._dynamo.guards:_empty_strided_cpu", functools.partial(_empty_strided, "cpu")
    ),
    "empty_on_cuda": _Name(
        "torch._C._dynamo.guards:_empty_strided_cuda", functools.partial(_empty_strided, "cuda")
    ),
    "current_gpu": _Name("torch._C:_cuda_getDevice", torch.cuda.current_device),
    "current_stream": _Name(
        "torch._C:_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
    ),
    # ---- Tracing ----
    "OpOverload": _Name("torch._ops:OpOverload", _TRACE),
    "without_torch_function": _Name("torch._C:DisableTorchFunction", _TRACE),
    "make_wrapper_subclass": _Name("torch._C:TensorBase._make_wrapper_subclass", _TRACE),
    "without_dispatch_modes": _Name(
        "torch.utils._python_dispatch:_disable_current_modes", _DECOMPOSE
    ),
    "decomposition_table": _Name("torch._decomp:decomposition_table", _DECOMPOSE),
    "is_forward_ad_enabled": _Name("torch._C:_is_fwd_grad_enabled", "trace an autograd.Function"),
    "KEYS_BY_NAME": _Name("torch._C:DispatchKey.__members__", _CUSTOM_OP),
    "PYTHON_KERNELS": _Name("torch.library:_impls", _CUSTOM_OP),
    # ---- Masks ----
    "tree_map_only": _Name("torch.utils._pytree:tree_map_only", "move a model's mask"),
    # torch.export refuses an input whose class is not registered, and says so.
    "register_pytree_node": _Name(
        "torch.utils._pytree:register_pytree_node", lambda *_, **__: None
    ),
    "GetAttrKey": _Name("torch.utils._pytree:GetAttrKey", "export a BlockMask as an input"),
    "adjust_block_mask": _Name(f"{_FLEX}:BlockMask._adjust", "crop an edited BlockMask"),
    "mask_mod_of_a_slice": _Name(f"{_FLEX}:_sliced_mask_mod_error", "recognise a sliced BlockMask"),
    # ---- torch.compile ----
    "HigherOrderOperator": _Name("torch._ops:HigherOrderOperator", _COMPILE),
    "patch_dynamo_config": _Name("torch._dynamo.config:patch", _COMPILE),
    "mod_index": _Name("torch._dynamo._trace_wrapped_higher_order_op:mod_index", _COMPILE),
    "GlobalSource": _Name("torch._dynamo.source:GlobalSource", _COMPILE),
    "TupleVariable": _Name(f"{_VARIABLES}:TupleVariable", _COMPILE),
    "UserFunctionVariable": _Name(f"{_VARIABLES}:UserFunctionVariable", _COMPILE),
    "build_variable": _Name(f"{_VARIABLES}:VariableTracker.build", _COMPILE),
    "wrap_fx_proxy": _Name(f"{_VARIABLES}.builder:wrap_fx_proxy", _COMPILE),
    "FlexVariable": _Name(
        f"{_VARIABLES}.higher_order_ops:FlexAttentionHigherOrderVariable", _COMPILE
    ),
    "VARIABLES_BY_OPERATOR": _Name(
        f"{_VARIABLES}.higher_order_ops:_hop_name_to_variable_class", _COMPILE
    ),
}
MODULES_OF_PURE_FUNCTIONS = ("torch._C._nn", "torch._C._special", "torch._C._linalg")


def _find(name: str) -> Any:
    """Each waits until it is asked for, because some take a second or more to import."""
    if name not in _NAMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    if name not in globals():
        path, otherwise = _NAMES[name]
        try:
            found = pkgutil.resolve_name(path)
        except (AttributeError, ImportError):
            is_feature = isinstance(otherwise, str)
            found = _Missing(path.replace(":", "."), str(otherwise)) if is_feature else otherwise
        globals()[name] = found
    return globals()[name]


def __getattr__(name: str) -> Any:
    return _find(name)


def refusal_without(*names: str) -> Callable[..., NoReturn] | None:
    """A function that raises the error, if one of those is gone."""
    return next((x.refuse for x in map(_find, names) if isinstance(x, _Missing)), None)


in_functorch = _find("in_functorch")


def in_forward_mode() -> bool:
    try:
        return bool(forward_ad._current_level >= 0)
    except AttributeError:
        return _may_be_in_transform()


def in_transform() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return in_forward_mode() or bool(in_functorch())


def allocator_on_current(device_type: str) -> Any:
    """`torch.empty_strided(shape, strides, dtype)` on the current device, as Inductor calls it."""
    return _find(f"empty_on_{device_type}")


def stream_getter(gpu: int) -> Callable[[], int]:
    """For the address of that GPU's current stream."""
    return functools.partial(_find("current_stream"), gpu)


def _read(owner: Any, path: str, feature: str) -> Any:
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError:
        _Missing(f"{type(owner).__name__}.{path}", feature).refuse()


def is_mutable(op: Any) -> bool:
    return bool(_read(op, "_schema", _DECOMPOSE).is_mutable)


def python_kernel(op: Any) -> Callable[..., Any] | None:
    """The kernel of a custom op that is written in Python."""
    prefix = f"{op.namespace}/{op.name().partition('::')[2]}/"
    if any(key.startswith(prefix) for key in _find("PYTHON_KERNELS")):
        for name in ("CompositeExplicitAutograd", "CPU"):
            if op.has_kernel_for_dispatch_key(key := _find("KEYS_BY_NAME")[name]):
                return functools.partial(_read(op, "_op_dk", _CUSTOM_OP), key)
    return None


def longest_of_nested(x: Any) -> Any:
    """As in PyTorch's attention, an eager call finds it once and the tensor remembers it."""
    if torch.compiler.is_compiling():
        return x._maybe_max_seqlen
    return _read(x, "_get_max_seqlen", _NESTED)()


def ragged_dimension(x: Any) -> Any:
    return x._ragged_idx if torch.compiler.is_compiling() else _read(x, "_ragged_idx", _NESTED)


def active_flop_formulas() -> list[dict[Any, Any]]:
    """The table of each FlopCounterMode that is counting."""
    if "torch.utils.flop_counter" not in sys.modules:
        return []
    # Other modes must not depend on it.
    modes: Any = getattr(torch.utils._python_dispatch, "_get_current_dispatch_mode_stack", list)
    tables = (getattr(getattr(mode, "counter", None), "flop_registry", None) for mode in modes())
    return [table for table in tables if table is not None]


def forget_kernels(op: Any) -> None:
    """The dispatcher that PyTorch's compiler uses remembers which kernels an operator has."""
    _read(op, "_dispatch_cache", "replace scaled_dot_product_attention").clear()


def mesh_of_context_parallel() -> Any:
    """Only the function that `context_parallel()` puts in SDPA's place knows it."""
    patched = torch.nn.functional.scaled_dot_product_attention
    if (mesh := inspect.getclosurevars(patched).nonlocals.get("device_mesh")) is None:
        _Missing("device_mesh in its wrapper of SDPA", _IN_CONTEXT).refuse()
    return mesh


def balances_load() -> bool:
    """Whether PyTorch's context parallelism gives each rank an early and a late chunk."""
    module = sys.modules.get(_CONTEXT_PARALLEL)
    return bool(_read(module, "_cp_options.enable_load_balance", _IN_CONTEXT))


def dtensors_are_context_parallel(dtensor: type) -> bool:
    """Whether a DTensor that is sharded by length has its rows in that order of PyTorch's."""
    handlers = _read(dtensor, "_op_dispatcher._custom_op_handlers", "take sharded lengths")
    return any("scaled_dot_product" in str(op) for op in handlers)


def is_gradient_watched(x: torch.Tensor) -> bool:
    """Whether someone may see the gradient that the running backward pass gives an inner tensor."""
    if x.retains_grad or getattr(x, "_backward_hooks", True):
        return True
    # The engine does not tell a node which inputs `torch.autograd.grad` was given.
    for top in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(top):
            if frame.f_code is torch.autograd.grad.__code__:
                inputs = frame.f_locals.get("inputs_tuple", frame.f_locals.get("inputs"))
                if not isinstance(inputs, tuple) or any(
                    y is x or not isinstance(y, torch.Tensor) for y in inputs
                ):
                    return True
    return False
