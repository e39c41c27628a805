"""Writes the checks that all that a call can read is as it was. Numbers and tensors' layouts go into a key instead."""

import abc
import collections
import contextvars
import enum
import functools
import gc
import inspect
import operator
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from bide._calls.native import Kind, kind_of, name_of
from bide._calls.reach import Reach
from bide._calls.survey import WATCHED_BUILT_INS, Obstacle, Survey

# More would take longer to check than most calls take to run.
MAX_CHECKS = 100_000
NO_SUBJECT = -1


class Operation(enum.IntEnum):
    # These add an object, or several, to the list.
    CONSTANT = 0
    ITEM = enum.auto()
    ATTRIBUTE = enum.auto()
    DICTIONARY = enum.auto()
    CALL = enum.auto()
    ENTRIES = enum.auto()
    ITEMS = enum.auto()
    # These only check.
    ABSENT = enum.auto()
    SIZE = enum.auto()
    IS = enum.auto()
    EQUAL = enum.auto()
    SAME = enum.auto()
    TYPE = enum.auto()
    INSTANCE = enum.auto()
    NUMBER = enum.auto()
    TENSOR = enum.auto()


_EQUAL = (str, bytes, range, torch.device, torch.finfo, torch.iinfo)
# Nothing about them changes, or nothing that a call can see without calling a function that is checked.
_FIXED = (
    *(types.NoneType, types.EllipsisType, types.NotImplementedType, bool, complex, object, types.CodeType, re.Pattern),
    *(torch.dtype, torch.layout, torch.memory_format, torch.qscheme, types.GenericAlias, types.UnionType),
    type(torch._C._VariableFunctions),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, type(vars(collections.namedtuple("_", "a"))["a"])),
)
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.CellType: ("cell_contents",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    slice: ("start", "stop", "step"),
    functools.partial: ("func", "args", "keywords"),
    collections.defaultdict: ("default_factory",),
}
_NUMPY_FUNCTIONS = ("ufunc", "_ArrayFunctionDispatcher")
_CACHE = type(functools.cache(abs))
_PLAIN_BASES: set[type] = {object, types.SimpleNamespace, threading.local, dict, collections.OrderedDict, list, tuple}
# What they make takes attributes by names that are data.
_NAMING_CLASSES = (operator.attrgetter, operator.methodcaller)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def package_of(cls: type) -> str:
    return str(getattr(cls, "__module__", ""))


def is_value(value: Any) -> bool:
    """Whether it holds nothing that can change, so that a replay may give the very object again."""
    kind = type(value)
    if kind in (tuple, frozenset, torch.Size):
        return all(map(is_value, value))
    is_number = package_of(kind) == "numpy" and (kind.__name__ in _NUMPY_FUNCTIONS or hasattr(kind, "__round__"))
    return kind in (int, float) or kind in _EQUAL or kind in _FIXED or is_number or hasattr(kind, "__members__")


@functools.lru_cache(maxsize=1024)
def _is_native(cls: type) -> bool:
    if not cls.__flags__ & _HEAP_TYPE or cls.__flags__ & _IMMUTABLE_TYPE:
        return True
    natives = (types.WrapperDescriptorType, types.MethodDescriptorType)
    return any(type(value) in natives and value.__objclass__ is cls for value in vars(cls).values())


def native_base(cls: type) -> type:
    """The class written in C that decides what an instance holds beside its attributes."""
    return cls if cls.__base__ is None or _is_native(cls) else native_base(cls.__base__)


def _cache_misses(cache: Any) -> int:
    return int(cache.cache_info().misses)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class Walk:
    """Visits all that the call can reach from its module, its arguments and its globals."""

    def __init__(self, survey: Survey, roots: tuple[Any, ...], hook: object) -> None:
        self.checks: list[tuple[Operation, int, Any]] = []
        # For each check, the place of the first object that it adds.
        self.first_added: list[int] = []
        # The places of the tensors in the list of objects, and of the dictionaries that hold attributes.
        self.tensors: list[int] = []
        self.attribute_holders: set[int] = set()
        self.reach = Reach(survey)
        self._objects = list(roots)
        self._places: dict[int, int] = {}
        self._found_codes: set[int] = set()
        self._hook = hook
        # A place, and whether C could call what is there, unseen.
        self._queue = collections.deque((place, True) for place in range(len(roots)))
        self._constants: dict[int, int] = {}
        self._walk()
        for getter in (abc.get_cache_token, *survey.getters):
            self._queue.append((self._add(Operation.CALL, NO_SUBJECT, getter, getter()), True))
        self._visit_globals()
        self._visit_class(torch.Tensor)
        self._walk()
        self.reach.check_all_found(self._found_codes)

    def _walk(self) -> None:
        while self._queue:
            self._visit(*self._queue.popleft())
            if len(self.checks) + len(self._objects) > MAX_CHECKS:
                raise Obstacle("can reach too many objects")

    def _check(self, operation: Operation, subject: int, operand: Any) -> None:
        self.checks.append((operation, subject, operand))
        self.first_added.append(len(self._objects))

    def _add(self, operation: Operation, subject: int, operand: Any, value: Any) -> int:
        self._check(operation, subject, operand)
        self._objects.append(value)
        return len(self._objects) - 1

    def _add_all(
        self, operation: Operation, subject: int, operand: Any, values: Iterable[Any], is_data: bool = True
    ) -> None:
        self._check(operation, subject, operand)
        first = len(self._objects)
        self._objects.extend(values)
        self._queue.extend((place, is_data) for place in range(first, len(self._objects)))

    def _constant(self, value: Any) -> int:
        if id(value) not in self._constants:
            self._constants[id(value)] = self._add(Operation.CONSTANT, 0, value, value)
        return self._constants[id(value)]

    def _attribute(self, subject: int, name: str) -> int:
        try:
            value = object.__getattribute__(self._objects[subject], name)
        except (AttributeError, ValueError):
            value = NotImplemented
        return self._add(Operation.ATTRIBUTE, subject, name, value)

    def _visit_globals(self) -> None:
        for (identity, name), is_used in self.reach.globals.items():
            namespace = self.reach.namespaces[identity]
            if name not in namespace:
                self._check(Operation.ABSENT, self._constant(namespace), name)
                continue
            place = self._add(Operation.ITEM, self._constant(namespace), name, namespace[name])
            if is_used and not (identity == id(__builtins__) and name in WATCHED_BUILT_INS):
                self._queue.append((place, True))
            else:
                self._check(Operation.IS, place, namespace[name])

    def _visit(self, place: int, is_data: bool) -> None:
        value = self._objects[place]
        kind = type(value)
        if kind is float or (kind is int and value.bit_length() < 64):
            self._check(Operation.NUMBER, place, kind)
        elif kind in _EQUAL or kind is int:
            self._check(Operation.EQUAL, place, value)
        elif kind in _FIXED or issubclass(kind, types.GenericAlias) or value is self._hook:
            self._check(Operation.IS, place, value)
        elif kind in (tuple, torch.Size):
            self._check(Operation.TYPE, place, kind)
            self._add_all(Operation.ITEMS, place, len(value), value)
        elif kind is types.BuiltinFunctionType:
            if is_data and (
                kind_of(value, vars(inspect)) is Kind.UNKNOWN or type(value.__self__) in (dict, list, set, torch.Tensor)
            ):
                raise Obstacle(f"uses {name_of(value)}")
            self._check(Operation.IS, place, value)
        elif issubclass(kind, type):
            if value in _NAMING_CLASSES and is_data:
                raise Obstacle(f"uses `{value.__name__}`")
            self._check(Operation.IS, place, value)
            self._visit_class(value)
        elif (first := self._places.setdefault(id(value), place)) != place:
            self._check(Operation.SAME, place, first)
        else:
            self._visit_new(place, value, is_data)

    def _visit_new(self, place: int, value: Any, is_data: bool) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._visit_function(place, value, is_data)
        elif issubclass(kind, torch.Tensor):
            if kind not in (torch.Tensor, nn.Parameter):
                raise Obstacle(f"can reach a tensor of the class `{kind.__name__}`")
            self._check(Operation.TENSOR, place, kind)
            self.tensors.append(place)
            self._visit_class(kind)
            self._visit_attributes(place, value)
        elif issubclass(kind, types.ModuleType) or value is sys.modules:
            self._check(Operation.IS, place, value)
            self._visit_class(kind)
            self._visit_namespace(value if value is sys.modules else vars(value))
        elif kind in (set, frozenset):
            self._check_keys(value)
            self._check(Operation.INSTANCE if kind is set else Operation.TYPE, place, kind)
            if value:
                self._check(Operation.EQUAL, self._add(Operation.CALL, place, frozenset, None), frozenset(value))
            else:
                self._check(Operation.SIZE, place, 0)
        elif kind is contextvars.ContextVar:
            self._check(Operation.IS, place, value)
            self._visit_call(place, kind.get, LookupError)
        elif kind is weakref.ref:
            self._check(Operation.TYPE, place, kind)
            self._visit_call(place, kind.__call__)
        elif kind in (_CACHE, types.MappingProxyType):
            self._check(Operation.IS, place, value)
            self._visit_contents(place, value)
        elif native_base(kind) in _PLAIN_BASES or native_base(kind) in _PARTS:
            self._visit_instance(place, value, is_data)
        elif is_value(value):
            self._check(Operation.IS, place, value)
            self._visit_class(kind)
        else:
            raise Obstacle(f"can reach a `{kind.__name__}`, whose state cannot be checked")

    def _visit_call(self, place: int, function: Callable[[Any], Any], *errors: type[Exception]) -> None:
        try:
            value = function(self._objects[place])
        except errors:
            value = NotImplemented
        self._queue.append((self._add(Operation.CALL, place, function, value), True))

    def _visit_contents(self, place: int, value: Any) -> None:
        """For what shows its contents only to the garbage collector. A cache gets new ones only when it misses."""
        contents = gc.get_referents(value)
        if type(value) is _CACHE:
            misses, getter = _cache_misses(value), functools.partial(_cache_misses, value)
            self._check(Operation.EQUAL, self._add(Operation.CALL, NO_SUBJECT, getter, misses), misses)
            contents = [part for part in contents if part is not vars(value)]
            contents = [item for part in contents for item in (part.values() if type(part) is dict else [part])]
            contents = [item for item in contents if type(item).__name__ != "_lru_list_elem"]
        self._queue.extend((self._constant(item), False) for item in contents if not is_value(item))

    def _visit_function(self, place: int, function: types.FunctionType, is_data: bool) -> None:
        """A closure is a new function each time that it is made, and a method is not."""
        code = function.__code__
        variables = self.reach.variables.get(id(code))
        if is_data and code.co_freevars:
            self._check(Operation.INSTANCE, place, types.FunctionType)
            self._check(Operation.IS, self._attribute(place, "__globals__"), function.__globals__)
        else:
            self._check(Operation.IS, place, function)
        if variables is not None or (is_data and code.co_freevars):
            self._check(Operation.IS, self._attribute(place, "__code__"), code)
        if not self.reach.names.isdisjoint(vars(function)):
            self._visit_attributes(place, function)
        if variables is None:
            return
        self._found_codes.add(id(code))
        for name in ("__defaults__", "__kwdefaults__")[: 2 if code.co_kwonlyargcount else 1]:
            self._queue.append((self._attribute(place, name), True))
        if function.__closure__:
            cells = self._attribute(place, "__closure__")
            self._check(Operation.ITEMS, cells, len(function.__closure__))
            self._objects.extend(function.__closure__)
            for cell, name in enumerate(code.co_freevars, cells + 1):
                if name in variables:
                    self._queue.append((self._attribute(cell, "cell_contents"), True))

    def _may_have_run(self, value: Any) -> bool:
        function = value.__func__ if type(value) in (classmethod, staticmethod) else value
        if type(function) is types.FunctionType:
            return id(function.__code__) in self.reach.variables
        return value is None or (callable(value) and not isinstance(value, type))

    def _visit_namespace(self, namespace: dict[str, Any]) -> None:
        if id(namespace) in self._places and namespace is not sys.modules:
            return
        place = self._places[id(namespace)] = self._constant(namespace)
        self._check(Operation.SIZE, place, len(namespace))
        for name, value in list(namespace.items()):
            if name in self.reach.names or (_is_special(name) and self._may_have_run(value)):
                self._queue.append((self._add(Operation.ITEM, place, name, value), False))

    def _visit_class(self, cls: type) -> None:
        if id(cls) in self._places or _is_native(cls):
            return
        place = self._places[id(cls)] = self._constant(cls)
        self._check(Operation.IS, self._add(Operation.ATTRIBUTE, place, "__mro__", cls.__mro__), cls.__mro__)
        self._visit_namespace(gc.get_referents(vars(cls))[0])
        for other in (*cls.__bases__, type(cls)):
            self._visit_class(other)

    def _visit_instance(self, place: int, value: Any, is_data: bool) -> None:
        kind = type(value)
        base = native_base(kind)
        self._check(Operation.INSTANCE, place, kind)
        self._visit_class(kind)
        members = (item for cls in kind.__mro__ if "__slots__" in vars(cls) for item in vars(cls).items())
        slots = [name for name, member in members if type(member) is types.MemberDescriptorType]
        for name in (*_PARTS.get(base, ()), *self.reach.names.intersection(slots)):
            self._queue.append((self._attribute(place, name), base not in (classmethod, staticmethod, property)))
        if issubclass(base, dict):
            self._visit_entries(place, value, None, True)
        elif issubclass(base, (list, tuple)):
            items = list(base.__iter__(value))
            self._add_all(Operation.ITEMS, place, len(items), items)
        # Every module has several OrderedDicts, on which nobody sets attributes.
        if (kind.__dictoffset__ or base is threading.local) and kind is not collections.OrderedDict:
            self._visit_attributes(place, value, is_data)

    def _visit_attributes(self, place: int, value: Any, is_data: bool = True) -> None:
        if issubclass(type(value), threading.local):
            attributes = vars(value)
            holder = self._add(Operation.CALL, place, vars, attributes)
        else:
            attributes = object.__getattribute__(value, "__dict__")
            holder = self._add(Operation.DICTIONARY, place, None, attributes)
        if (first := self._places.setdefault(id(attributes), holder)) != holder:
            self._check(Operation.SAME, holder, first)
        self.attribute_holders.add(holder)
        self._visit_entries(holder, attributes, None if self.reach.lists_attributes else self.reach.names, is_data)

    def _check_keys(self, keys: Iterable[Any]) -> None:
        for key in keys:
            if type(key) is not str and not is_value(key) and not isinstance(key, type):
                raise Obstacle(f"can reach a set or a dictionary with a `{type(key).__name__}` as a key")

    def _visit_entries(self, place: int, dictionary: dict[Any, Any], names: set[str] | None, is_data: bool) -> None:
        """Without `names`, all the values can be read."""
        keys = tuple(dict.keys(dictionary))
        self._check_keys(keys)
        read = tuple(names is None or key in names for key in keys)
        order = collections.OrderedDict.__iter__ if isinstance(dictionary, collections.OrderedDict) else None
        values = [value for value, wanted in zip(dict.values(dictionary), read, strict=True) if wanted]
        self._add_all(Operation.ENTRIES, place, (keys, read, order), values, is_data)
