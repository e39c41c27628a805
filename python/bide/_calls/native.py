"""Which functions written in C a replay may leave out. Nothing can be seen of what they do, so they are listed."""

import collections
import contextvars
import enum
import functools
import inspect
import re
import types
from typing import Any

import torch


class Kind(enum.Enum):
    # Its result depends on its arguments alone, or on what a script's key holds. It changes only those, or calls ops.
    PURE = enum.auto()
    # It takes nothing, and returns one of PyTorch's settings.
    GETTER = enum.auto()
    DROPS_CASTS = enum.auto()
    UNKNOWN = enum.auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PURE = {
    "builtins": _names("""
        abs all any bin callable chr divmod format hex isinstance issubclass iter len max min next oct ord pow repr
        round sorted sum vars"""),
    "_abc": _names("_abc_instancecheck _abc_subclasscheck"),
    "_functools": _names("reduce"),
    "sys": _names("intern getrecursionlimit"),
}
_PURE_MODULES = ("math", "cmath", "_operator", "_bisect", "torch._ops.aten")
_PURE_OWNERS: tuple[type, ...] = (
    *(dict, list, tuple, set, frozenset, str, bytes, int, float, complex, slice, range, collections.deque),
    *(types.GeneratorType, types.MappingProxyType, contextvars.ContextVar, re.Pattern, re.Match),
    *(type({}.keys()), type({}.items())),
)
_PURE_ON_CLASSES = _names("__new__ __subclasshook__ __class_getitem__ __instancecheck__ fromkeys from_iterable mro")
_TORCH_MODULES = ("torch", "torch._C", "torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special")
# Beside the names of ATen's ops.
_PURE_IN_TORCH = _names("""
    bfloat16 bool byte char cpu cuda dim double element_size float get_device half int is_contiguous long ndimension
    nelement numel short size stride type _has_torch_function _has_torch_function_unary _has_torch_function_variadic
    _infer_size _parse_to _log_api_usage_once _set_grad_enabled is_grad_enabled is_inference_mode_enabled
    is_autocast_enabled set_autocast_enabled get_autocast_dtype set_autocast_dtype is_autocast_cache_enabled
    set_autocast_cache_enabled autocast_increment_nesting autocast_decrement_nesting _is_autocast_available
    _is_any_autocast_enabled _get_device_properties _get_privateuse1_backend_name
    _cuda_isCurrentStreamCapturing tensor as_tensor""")
# These have the names of ops, and yet read or change a tensor with none.
_NO_OPS = _names("""
    backward data_ptr is_leaf manual_seed output_nr rename rename_ requires_grad_ retain_grad retains_grad
    seed set_data storage_offset _backward _version""")
_GETTER_NAME = re.compile(r"_?(cuda_)?(is|get|has|len)[_A-Z]")

# What a script's key does not hold, and what its ops would not do.
UNKEYED_ATTRIBUTES = _names("""
    grad _grad grad_fn is_leaf retains_grad output_nr grad_dtype _version _base _cdata""")
UNREPLAYED_ATTRIBUTES = UNKEYED_ATTRIBUTES | _names(
    "data requires_grad names real imag _backward_hooks __class__ __dict__"
)


@functools.cache
def _op_names() -> frozenset[str]:
    names = (name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names())
    return frozenset(name.removeprefix("aten::") for name in names) - _NO_OPS


def _is_getter(function: Any) -> bool:
    if not _GETTER_NAME.match(function.__name__):
        return False
    try:
        return isinstance(function(), (bool, int, str, torch.dtype, types.NoneType))
    except (TypeError, RuntimeError):
        return False


def _classify(function: Any) -> Kind:
    owner, module, name = function.__self__, function.__module__, function.__name__
    if isinstance(owner, torch.Tensor) or module in _TORCH_MODULES or name == "_get_device_properties":
        if name == "clear_autocast_cache":
            return Kind.DROPS_CASTS
        if name in _PURE_IN_TORCH or name in _op_names():
            return Kind.PURE
        return Kind.GETTER if not isinstance(owner, torch.Tensor) and _is_getter(function) else Kind.UNKNOWN
    is_pure = (
        module in _PURE_MODULES
        or name in _PURE.get(module, ())
        or isinstance(owner, _PURE_OWNERS)
        or (isinstance(owner, type) and name in _PURE_ON_CLASSES)
    )
    return Kind.PURE if is_pure else Kind.UNKNOWN


_kinds: dict[tuple[int, str | None, str], Kind] = {}


def kind_of(function: Any, caller: dict[str, Any]) -> Kind:
    """`caller` are the globals of the code that uses it."""
    # Other code could look the number up in a table that outlives the call.
    if function is id and caller is vars(inspect):
        return Kind.PURE
    key = (id(type(function.__self__)), function.__module__, function.__qualname__)
    if (kind := _kinds.get(key)) is None:
        kind = _kinds[key] = _classify(function)
    return kind


def name_of(function: Any) -> str:
    if (function.__module__ or "").startswith("bide"):
        return "something that needs a tensor's memory, or waits for it"
    return f"`{function.__qualname__ if function.__module__ is None else function.__name__}`"
