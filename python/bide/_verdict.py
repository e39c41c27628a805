"""What a steady step waits for, and the changes that would gain most."""

import re
import statistics
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from bide import _C

_MOST_ADVICE = 4
# With fewer graphs than this since the last compile, the loop has not settled.
_STEADY_GRAPHS = 3
_SIZES = "its sizes|other sizes"
_ENDS_STEP = re.compile(r"a training step ended|bide\.sync|a loop came round|other ranks")


class Kind(IntEnum):
    """As `EventKind` in event_log.h."""

    FLUSH, COMPILE, FALLBACK, UNCAPTURED, PYTHON, BACKWARD, WAIT, BETWEEN = range(8)


class Event(NamedTuple):
    kind: int
    cause: str
    source: str
    times: int
    seconds: float
    steady_times: int
    steady_seconds: float

    @property
    def is_learning(self) -> bool:
        return self.cause.endswith("was new for these shapes")


class Advice(NamedTuple):
    cause: str
    source: str
    remedy: str


# In the order of what they tend to gain.
_REMEDIES = (
    (
        Kind.FALLBACK,
        "shares its memory",
        "Ops on that tensor cannot be deferred. Drop the other reference to it, or clone() the tensor once.",
    ),
    (
        Kind.FALLBACK,
        _SIZES,
        'Changing shapes are compiled once the work has paid for it. Pad to a few sizes, or pass compile="always".',
    ),
    (
        Kind.FALLBACK,
        "a value is read after every op",
        "Nothing is left to fuse. Gather the values in a tensor, and read that once.",
    ),
    (
        Kind.FALLBACK,
        "^(?!c10d::).*(is not a deferrable op|cannot be deferred|reads host memory)",
        "The op runs eagerly, and ends the graph. Move it out of the loop, or use one of fixed shape, such as where().",
    ),
    (Kind.COMPILE, _SIZES, "Changing shapes cost compiles, and get slower kernels. Pad to a few sizes."),
    (
        Kind.FLUSH,
        "was printed|read a (value|tensor)|raw memory was accessed",
        "Each read ends the graph. Print or read only every so many steps, and after the optimizer's step.",
    ),
    (Kind.COMPILE, ": ", "The graph differs from an earlier one. Keep that the same from step to step."),
)
_REMEDIES_FOR_PYTHON = (
    (Kind.PYTHON, "", "Move that line out of the module, whose Python can then be skipped."),
    (Kind.BACKWARD, "", "Autograd's engine runs each node. Use a plain loss.backward() where you can."),
)
_SKIP_PYTHON = (
    "Put the step's ops in a module's forward, or in torch.compile(f, backend=\"bide\"), which skips their Python. "
    "Move other work, such as loading data, to workers."
)


def read_events() -> list[Event]:
    return [Event(*row) for row in _C.event_log()]


def _count_steps(events: list[Event]) -> int:
    """Since the last compile. Failing a sign of where a step ends, it is how often most causes have come."""
    causes = [event for event in events if event.kind in (Kind.FLUSH, Kind.FALLBACK) and not event.is_learning]
    causes = [event for event in causes if event.steady_times >= _STEADY_GRAPHS]
    ends = sum(event.steady_times for event in causes if _ENDS_STEP.match(event.cause))
    return ends or min(statistics.multimode(event.steady_times for event in causes), default=0)


def _advise(events: list[Event], remedies: tuple[tuple[Kind, str, str], ...], steps: int) -> Iterator[Advice]:
    for kind, pattern, remedy in remedies:
        # What happens only now and then costs little, but for a compile. A module is judged once.
        is_rare = kind in (Kind.COMPILE, Kind.PYTHON)
        least = (1 if pattern == _SIZES or kind == Kind.PYTHON else 2) if is_rare else max(steps // 4, 2)
        for event in sorted(events, key=lambda event: -event.times):
            times = event.steady_times if steps and not is_rare else event.times
            if event.kind == kind and times >= least and re.search(pattern, event.cause):
                yield Advice(event.cause, event.source, remedy)


def judge(events: list[Event], runs_on_gpu: bool) -> tuple[str, list[Advice]]:
    """The verdict, which is empty if nothing has run."""
    flushes = [event for event in events if event.kind == Kind.FLUSH]
    if not any(event.times for event in events):
        return "", []

    def steady_seconds(*kinds: Kind) -> float:
        return sum(event.steady_seconds for event in events if event.kind in kinds)

    steps = _count_steps(events)
    compiling = sum(event.seconds for event in events if event.kind == Kind.COMPILE)
    advice = list(_advise(events, _REMEDIES, steps))
    if not steps:
        state = f"waits for compiling, {compiling:.2f} s so far" if compiling else "has not repeated"
        verdict = f"No steady step yet: the program {state}."
    else:
        parts = {
            "Python": steady_seconds(Kind.BETWEEN),
            "launches" if runs_on_gpu else "kernels": steady_seconds(Kind.FLUSH, Kind.FALLBACK),
            **({"kernels, at a read": steady_seconds(Kind.WAIT)} if runs_on_gpu else {}),
        }
        longest = max(parts, key=parts.__getitem__)
        figures = ", ".join(f"{seconds / steps * 1e3:.3g} ms for {name}" for name, seconds in parts.items())
        graphs = sum(event.steady_times for event in flushes) / steps
        verdict = f"A steady step waits most for {longest}: {figures}. Graphs in a step: {graphs:.2g}."
        if compiling:
            verdict += f" Compiling took {compiling:.2f} s before."
        if longest == "Python":
            advice += _advise(events, _REMEDIES_FOR_PYTHON, steps)
            loop = max(flushes or events, key=lambda event: event.steady_times)
            advice.append(Advice("the loop is bound by Python", loop.source, _SKIP_PYTHON))
    distinct: dict[str, Advice] = {}
    for each in advice:
        distinct.setdefault(each.remedy, each)
    return verdict, list(distinct.values())[:_MOST_ADVICE]
