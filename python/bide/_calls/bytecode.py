"""What each line of a function could read or write, by name."""

import dis
import functools
import importlib.util
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBAL_USES = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")
_SUBSCRIPTS = ("BINARY_SUBSCR", "STORE_SUBSCR", "BINARY_OP")


@dataclass
class Line:
    # A global and the attributes that are taken from it in a row, such as ("torch", "nn", "functional").
    chains: list[list[str]] = field(default_factory=list)
    loads: set[str] = field(default_factory=set)
    stores: set[str] = field(default_factory=set)
    # Strings that could be used as names.
    words: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    # A relative one starts with dots.
    imports: list[str] = field(default_factory=list)
    lists_attributes: bool = False


def _words_in(constant: Any) -> set[str]:
    if isinstance(constant, (tuple, frozenset)):
        return {word for item in constant for word in _words_in(item)}
    return {constant} if isinstance(constant, str) and constant.isidentifier() else set()


def _takes_one_key(after: list[dis.Instruction]) -> bool:
    """Whether the dictionary on the stack is only asked for a key that is spelled out."""
    first, second = after[0], after[min(1, len(after) - 1)]
    if first.opname == "LOAD_CONST":
        return second.opname in _SUBSCRIPTS
    return first.opname == "CONTAINS_OP" or (first.argval == "get" and second.opname == "LOAD_CONST")


def lines_of(code: CodeType) -> dict[int, Line]:
    # Code objects that differ only in their line numbers may compare equal.
    return _lines_of(code, id(code))


@functools.lru_cache(maxsize=4096)
def _lines_of(code: CodeType, _identity: int) -> dict[int, Line]:
    starts = {offset: number for offset, number in dis.findlinestarts(code) if number is not None}
    lines: dict[int, Line] = defaultdict(Line)
    instructions, numbers, number = [], [], code.co_firstlineno
    for instruction in dis.get_instructions(code):
        number = starts.get(instruction.offset, number)
        if instruction.opname != "EXTENDED_ARG" or instruction.is_jump_target:
            instructions.append(instruction)
            numbers.append(number)
    chain: list[str] | None = None
    for i, instruction in enumerate(instructions):
        line, kind, value = lines[numbers[i]], instruction.opname, instruction.argval
        if kind in _ATTRIBUTE_LOADS and value == "__dict__":
            line.lists_attributes |= not _takes_one_key(instructions[i + 1 : i + 3])
        if kind in _ATTRIBUTE_LOADS and chain is not None and not instruction.is_jump_target:
            chain.append(value)
            continue
        chain = None
        if kind in _GLOBAL_USES:
            line.chains.append([value])
            chain = line.chains[-1] if kind.startswith("LOAD") else None
        elif kind in ("STORE_ATTR", "DELETE_ATTR"):
            line.stores.add(value)
        elif kind == "IMPORT_NAME":
            line.imports.append("." * instructions[i - 2].argval + value)
        elif instruction.opcode in dis.hasname:
            line.loads.add(value)
        elif instruction.opcode in dis.hasconst:
            line.words |= _words_in(value)
        else:
            line.variables |= _words_in(value)
    return dict(lines)


def imported_names(name: str, namespace: dict[str, Any]) -> set[str]:
    """The modules that an import could give: `import a.b` gives `a`."""
    whole = importlib.util.resolve_name(name, namespace.get("__package__"))
    return {whole, whole.partition(".")[0]} if not name.startswith(".") else {whole}
