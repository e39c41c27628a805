"""From the lines that a call has run, the globals that it can read and the names of the attributes."""

import builtins
import sys
from collections import defaultdict
from types import CodeType, ModuleType
from typing import Any

from torch import nn

from bide._calls.bytecode import Line, imported_names, lines_of
from bide._calls.native import UNKEYED_ATTRIBUTES, UNREPLAYED_ATTRIBUTES
from bide._calls.survey import Function, Obstacle, Survey

# They use `__dict__` only for the name that they are given.
_KEYED = {id(method.__code__) for method in (nn.Module.__getattr__, nn.Module.__setattr__)}


class Reach:
    def __init__(self, survey: Survey) -> None:
        self.loads, self.stores, self._words = set(survey.loads), set(survey.stores), set[str]()
        self.lists_attributes = "__dict__" in survey.loads
        # For each namespace and name, whether the value is used in any other way than for an attribute of a module.
        self.globals: dict[tuple[int, str], bool] = {}
        self.namespaces: dict[int, dict[str, Any]] = {}
        # By the identity of each code that has run, the variables that it has used.
        self.variables: dict[int, set[str]] = defaultdict(set)
        self._codes = {id(function.code): function.code for function in survey.functions.values()}
        for function in survey.functions.values():
            lines = lines_of(function.code)
            self.variables[id(function.code)].add("__class__")
            for number in function.lines & lines.keys():
                self._add_line(function, lines[number])
        for name in sorted(self.loads & UNKEYED_ATTRIBUTES):
            raise Obstacle(f"reads `.{name}`")
        for name in sorted(self.stores & UNREPLAYED_ATTRIBUTES):
            raise Obstacle(f"sets `.{name}`")
        self.names = self.loads | self.stores | self._words

    def _add_line(self, function: Function, line: Line) -> None:
        self.loads |= line.loads
        self.stores |= line.stores
        self._words |= line.words
        self.variables[id(function.code)] |= line.variables
        self.lists_attributes |= line.lists_attributes and id(function.code) not in _KEYED
        for name, *attributes in line.chains:
            self.lists_attributes |= name == "vars"
            if name not in function.namespace:
                self._add_chain(function.namespace, name, [])
            self._add_chain(function.namespace if name in function.namespace else vars(builtins), name, attributes)
        for statement in line.imports:
            for name in imported_names(statement, function.namespace):
                self._add_chain(sys.modules, name, [])

    def _add_chain(self, namespace: dict[str, Any], name: str, attributes: list[str]) -> None:
        value = namespace.get(name)
        goes_on = bool(attributes) and type(value) is ModuleType and attributes[0] in vars(value)
        self.namespaces[id(namespace)] = namespace
        self.globals[id(namespace), name] = self.globals.get((id(namespace), name), False) or not goes_on
        if goes_on:
            self._add_chain(vars(value), attributes[0], attributes[1:])
        else:
            self.loads.update(attributes)

    def check_all_found(self, found: set[int]) -> None:
        """Code that has run without being found, such as a finalizer, was reached by a way that is not checked."""
        nested = {id(inner) for code in self._codes.values() for inner in code.co_consts if type(inner) is CodeType}
        for identity in self._codes.keys() - found - nested:
            raise Obstacle(f"runs `{self._codes[identity].co_name}`, and it is not known why")
