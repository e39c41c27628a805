"""Watches one call, and notes the lines of Python that it runs. What these name is all that the call can read."""

import builtins
import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from torch import nn

from bide import _C
from bide._calls.native import Kind, kind_of, name_of

_READERS, _WRITERS = ("getattr", "hasattr"), ("setattr", "delattr")
# They are replaced while a call is watched, so that the names that they are given can be seen.
WATCHED_BUILT_INS = _READERS + _WRITERS
# A function that uses one of these may take an attribute by a name that it has computed.
_ATTRIBUTE_METHODS = frozenset(("__getattr__", "__getattribute__", "__setattr__", "__delattr__"))
# It only looks at modules that have been imported already.
_IMPORT_HELPER = "_handle_fromlist"


class Obstacle(Exception):
    """Why a call cannot be replayed. The text goes on from the module's name."""


@dataclass
class Function:
    code: CodeType
    namespace: dict[str, Any]
    lines: set[int] = field(default_factory=set)


@dataclass
class Survey:
    # By the identities of the code and the globals.
    functions: dict[tuple[int, int], Function] = field(default_factory=dict)
    # Names of attributes that were computed.
    loads: set[str] = field(default_factory=lambda: {"_call_impl"})
    stores: set[str] = field(default_factory=set)
    getters: set[Callable[[], Any]] = field(default_factory=set)

    def covers(self, other: "Survey") -> bool:
        mine = self.functions
        has_lines = all(key in mine and function.lines <= mine[key].lines for key, function in other.functions.items())
        return has_lines and other.loads <= self.loads and other.stores <= self.stores and other.getters <= self.getters

    def add(self, other: "Survey") -> None:
        for key, function in other.functions.items():
            self.functions.setdefault(key, Function(function.code, function.namespace)).lines |= function.lines
        self.loads |= other.loads
        self.stores |= other.stores
        self.getters |= other.getters


def _noting(original: Callable[..., Any], names: set[str]) -> Callable[..., Any]:
    def by_name(*args: Any) -> Any:
        if len(args) > 1 and type(args[1]) is str and _C.is_in_op() is False:
            names.add(args[1])
        return original(*args)

    return by_name


class Watcher:
    """The observer of ops must be running. Only one thread may watch at a time."""

    def __init__(self, hook: Any) -> None:
        self.survey = Survey()
        # The inner modules whose calls have met an obstacle.
        self.obstructed: list[nn.Module] = []
        self._tracers: dict[tuple[int, int], Callable[..., Any]] = {}
        self._hook = hook.__get__.__code__
        self._unseen = {
            id(self._hook),
            id(_noting(getattr, set()).__code__),
            *(id(method.__code__) for method in (Watcher.run, Watcher._start, Watcher._stop)),
        }
        self._importing = self._has_stopped = False
        self._built_ins = {name: vars(builtins)[name] for name in WATCHED_BUILT_INS}
        self._collects = gc.isenabled()

    def run(self, module: Any, args: Any, kwargs: Any) -> Any:
        try:
            self._start()
            return module._call_impl(*args, **kwargs)
        finally:
            self._stop()

    def _start(self) -> None:
        # A collection would run other objects' finalizers in the middle of the call.
        gc.disable()
        for name, original in self._built_ins.items():
            vars(builtins)[name] = _noting(original, self.survey.loads if name in _READERS else self.survey.stores)
        sys.setprofile(self._on_event)
        sys.settrace(self._on_call)

    def _stop(self) -> None:
        """The rest of a call that has met an obstacle must find all as usual: it may be Dynamo's, or a debugger's."""
        if self._has_stopped:
            return
        self._has_stopped = True
        sys.setprofile(None)
        sys.settrace(None)
        vars(builtins).update(self._built_ins)
        if self._collects:
            gc.enable()

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        is_in_op = _C.is_in_op()
        if is_in_op is None:
            return self._give_up(frame.f_back)
        code = frame.f_code
        if is_in_op or self._importing or id(code) in self._unseen:
            return None
        key = (id(code), id(frame.f_globals))
        if (tracer := self._tracers.get(key)) is not None:
            return tracer
        if frame.f_back is not None and frame.f_back.f_code is self._hook:
            return None
        if code.co_name == _IMPORT_HELPER:
            self._importing = True
            return self._on_import
        function = self.survey.functions[key] = Function(code, frame.f_globals)
        tracer = self._tracers[key] = self._tracer_for(function)
        return tracer

    def _give_up(self, frame: FrameType | None) -> None:
        self._stop()
        while frame is not None and frame.f_code is not Watcher.run.__code__:
            if frame.f_code is nn.Module._wrapped_call_impl.__code__:
                self.obstructed.append(frame.f_locals["self"])
            frame = frame.f_back

    def _on_import(self, _frame: FrameType, event: str, _argument: Any) -> None:
        self._importing = event != "return"

    def _tracer_for(self, function: Function) -> Callable[..., Any]:
        """A tracer that returns nothing stays in place."""
        add, names = function.lines.add, {*function.code.co_names, function.code.co_name}
        if names.isdisjoint(_ATTRIBUTE_METHODS):
            return lambda frame, _event, _argument: add(frame.f_lineno)
        computed = self.survey.loads if names.isdisjoint(("__setattr__", "__delattr__")) else self.survey.stores

        def trace(frame: FrameType, event: str, _argument: Any) -> None:
            add(frame.f_lineno)
            if event == "return":
                computed.update(value for value in frame.f_locals.values() if type(value) is str)

        return trace

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or self._importing or id(frame.f_code) in self._unseen or _C.is_in_op() is not False:
            return
        kind = kind_of(function, frame.f_globals)
        if kind is Kind.GETTER:
            self.survey.getters.add(function)
        elif kind is Kind.DROPS_CASTS:
            _C.note_casts_dropped()
        elif kind is Kind.UNKNOWN:
            _C.note_obstacle(f"calls {name_of(function)}")
            self._give_up(frame)
