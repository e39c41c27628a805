"""When a module's calls are observed, and which capture serves a call."""

import collections
import threading
import weakref
from typing import Any

import torch
from torch import nn

from bide import _C
from bide._calls.capture import Capture, Pattern, capture
from bide._calls.pattern import package_of
from bide._calls.survey import Obstacle, Survey, Watcher
from bide._checkpoints import FirstPass, Recomputation, current_pass

# Observing a call costs about as much as running it this often, so a shorter loop is left alone.
_CALLS_BEFORE_SURVEY = 8
# Observing takes at most this share of the time, and saves up no more than so many seconds.
_TIME_SHARE, _MAX_CREDIT = 0.25, 2.0
# The seconds of a model's Python for each op, as it is and observed, and those of writing and trying a pattern's check.
_SECONDS_PER_OP, _SECONDS_PER_OBSERVED_OP, _SECONDS_PER_CHECK = 30e-6, 160e-6, 12e-6
# What a pattern is taken to have had if it met an obstacle.
_CHECKS_OF_FAILURE = 10_000
# A call may go a few ways, such as with a cache and without. After that each try waits so many times as long.
_FREE_TRIES, _BACKOFF = 3, 4
# After so many calls in a row that no capture has served, as many again are not even checked.
_MAX_MISSES = 1024
# A replay takes as long as the Python of a few ops, and so many checks as long as that of one.
_MIN_OPS, _CHECKS_PER_OP = 3, 300
_MAX_PATTERNS, _MAX_CLASSES = 8, 256
# For one pattern: about 40 MB.
_MAX_OPS, _MAX_KEYS_SEEN = 100_000, 1 << 14
# For all modules: about 10 MB.
_MAX_LAYOUTS_SEEN = 1 << 16
FOR_EVER = float("inf")


class _Backoff:
    """Lets ever more chances go by after each try that comes to nothing."""

    def __init__(self) -> None:
        self._tries = self.wait = 0

    def allows(self) -> bool:
        self.wait -= 1
        return self.wait < 0

    def note_try(self, is_refused: bool) -> None:
        self._tries = max(self._tries + 1, _FREE_TRIES + 2 if is_refused else 0)
        self.wait = _BACKOFF ** (self._tries - _FREE_TRIES) if self._tries > _FREE_TRIES else 0


class _Sightings:
    """Tells what will come again from what has come twice by chance, and not as part of a loop."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        # For a value and a module: how often it has come, and the module's value before it.
        self._seen: dict[int, tuple[int, int]] = {}

    def recurs(self, value: int, previous: int, identity: int) -> bool:
        sighting = value ^ identity
        count, before = self._seen.get(sighting, (0, 0))
        if count >= _CALLS_BEFORE_SURVEY:
            return True
        if len(self._seen) == self._limit:
            self._seen.clear()
        is_in_loop = count > 0 and previous in (value, before)
        self._seen[sighting] = _CALLS_BEFORE_SURVEY if is_in_loop else count + 1, previous
        return is_in_loop

    def clear(self) -> None:
        self._seen.clear()


class _Captures:
    """Those of one pattern, which serves every module that is built alike."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        # None for a key whose call had better run.
        self.by_key: dict[bytes, Capture | None] = {}
        self._keys = _Sightings(_MAX_KEYS_SEEN)
        # The layouts of arguments that have had a capture.
        self.layouts: set[int] = set()
        self.ops = 0
        self.may_ask = True
        self.backoff = _Backoff()
        # Set once a call has run lines that the pattern does not allow for.
        self.is_too_narrow = False

    def is_due(self, key: bytes, previous: bytes, layouts: int, identity: int, is_forced: bool) -> bool:
        """A size or a number that never comes again is not worth a capture, even if the next layer has it too. The
        layouts are known to recur, and are taken to be all that differs the first time."""
        if key in self.by_key:
            return False
        is_first = not self.by_key or layouts not in self.layouts
        return (
            (is_forced or is_first or self._keys.recurs(hash(key), hash(previous), identity))
            and self.ops < _MAX_OPS
            and self.backoff.allows()
        )


class _Budget:
    """It reads no clock. A replay whose test goes the other way leaves ops in the graph, which may then run op by op
    and round otherwise, so the program alone must decide when replays begin."""

    def __init__(self) -> None:
        self._credit, self._ops = _MAX_CREDIT, 0

    def allows(self) -> bool:
        before, self._ops = self._ops, _C.recorded_ops()
        self._credit = min(self._credit + (self._ops - before) * _SECONDS_PER_OP * _TIME_SHARE, _MAX_CREDIT)
        return self._credit >= 0

    def spend(self, seconds: float) -> None:
        self._credit -= seconds

    def refill(self) -> None:
        self._credit = _MAX_CREDIT


_budget = _Budget()
_layouts_seen = _Sightings(_MAX_LAYOUTS_SEEN)
_observing = threading.Lock()
_by_class: collections.OrderedDict[type, list[_Captures]] = collections.OrderedDict()
_sites: dict[int, "Site"] = {}
find_site = _sites.get


def forget() -> None:
    _sites.clear()
    _by_class.clear()
    _layouts_seen.clear()
    _budget.refill()


def site_of(module: nn.Module, is_forced: bool) -> "Site":
    if (site := _sites.get(id(module))) is None:
        site = _sites[id(module)] = Site(module, is_forced)
    return site


def _can_observe() -> bool:
    # A checkpoint's second pass is cut short, and its first has the same key.
    recomputes = torch._C._current_graph_task_id() != -1 and torch._C._autograd._top_saved_tensors_default_hooks(False)
    return not recomputes and not _C.is_intercepted()


def _replay(found: Capture, objects: list[Any]) -> bool:
    checkpoint = current_pass()
    if type(checkpoint) is FirstPass:
        try:
            return _C.replay(found.script, objects, checkpoint.watched)
        finally:
            checkpoint.watched.clear()
    if type(checkpoint) is not Recomputation:
        return _C.replay(found.script, objects)
    is_replayed = _C.replay(found.script, objects, checkpoint.saved, checkpoint.count)
    checkpoint.stop_if_done()
    return is_replayed


def _keep(known: list[_Captures], captures: _Captures) -> None:
    known[:] = [captures, *(other for other in known if other is not captures and not other.is_too_narrow)][
        :_MAX_PATTERNS
    ]


class Site:
    """One module. Nothing here refers to it, and it holds nothing of this."""

    def __init__(self, module: nn.Module, is_forced: bool) -> None:
        identity, forget_site = id(module), _sites.pop
        self._identity = identity
        self._reference = weakref.ref(module, lambda _: forget_site(identity, None))
        is_one_op = package_of(type(module)).startswith("torch.nn.") and not vars(module).get("_modules")
        # How many more calls go by without a look.
        self.sleep = 0 if is_forced else FOR_EVER if is_one_op else _CALLS_BEFORE_SURVEY - 1
        self._known: list[_Captures] = []
        self._survey: Survey | None = None
        self._backoff = _Backoff()
        self._misses = 0
        self._last_key, self._last_layouts = b"", 0

    def call(self, hook: Any, module: nn.Module, is_forced: bool, /, *args: Any, **kwargs: Any) -> Any:
        """`is_forced` captures all that can be, whatever it costs."""
        before, self._last_layouts = self._last_layouts, _C.hash_layouts(args, kwargs, torch.Tensor)
        # With sizes that keep changing, the matches of all the modules would take half as long as their calls.
        if not (is_forced or _layouts_seen.recurs(self._last_layouts, before, self._identity)):
            self._note_miss()
            return module._call_impl(*args, **kwargs)
        roots = (module, args, kwargs)
        captures, key, found, objects = self._match(self._known, roots)
        if captures is None and self._backoff.wait <= 0:
            captures, key, found, objects = self._match(_by_class.get(type(module), []), roots)
            if captures is not None:
                _keep(self._known, captures)
        previous, self._last_key = self._last_key, key
        if captures is not None and found is not None:
            if _replay(found, objects):
                self._misses = 0
                return found.finish(objects)
            # Each wrong guess leaves ops in the graph, so a test that goes both ways is left to Python.
            captures.may_ask, captures.ops = False, 0
            captures.by_key.clear()
            captures, key, _, objects = self._match([captures], roots)
        self._note_miss()
        if captures is None:
            is_due = self._backoff.allows()
        else:
            is_due = captures.is_due(key, previous, self._last_layouts, self._identity, is_forced)
        if not (is_due and _can_observe() and _observing.acquire(blocking=False)):
            objects.clear()
            return module._call_impl(*args, **kwargs)
        try:
            if not is_forced and not _budget.allows():
                # The lock keeps the modules inside from spending what this one is waiting for.
                objects.clear()
                return module._call_impl(*args, **kwargs)
            start = _C.recorded_ops()
            try:
                return self._observe(hook, roots, captures, key, objects, is_forced)
            finally:
                _budget.spend((1 + _C.recorded_ops() - start) * _SECONDS_PER_OBSERVED_OP)
        finally:
            _observing.release()

    def _note_miss(self) -> None:
        self._misses += 1
        if self._misses >= _MAX_MISSES and self._misses.bit_count() == 1:
            self.sleep = self._misses

    @staticmethod
    def _match(
        known: list[_Captures], roots: tuple[Any, ...]
    ) -> tuple[_Captures | None, bytes, Capture | None, list[Any]]:
        for captures in known:
            if not captures.is_too_narrow and (match := _C.match(captures.pattern.matcher, roots, captures.by_key)):
                return captures, *match
        return None, b"", None, []

    def _back_off(self, captures: _Captures | None, is_refused: bool = False) -> None:
        backoff = self._backoff if captures is None else captures.backoff
        backoff.note_try(is_refused)
        if not any(known.ops for known in self._known):
            self.sleep, backoff.wait = backoff.wait, 0

    def _add_pattern(self, survey: Survey, hook: Any, roots: tuple[Any, ...]) -> None:
        self._survey = None
        checks = _CHECKS_OF_FAILURE
        try:
            captures = _Captures(Pattern(survey, roots, hook))
            checks = len(captures.pattern.checks)
        finally:
            _budget.spend(checks * _SECONDS_PER_CHECK)
        _keep(self._known, captures)
        _keep(_by_class.setdefault(type(roots[0]), []), captures)
        if len(_by_class) > _MAX_CLASSES:
            _by_class.popitem(last=False)

    def _observe(
        self,
        hook: Any,
        roots: tuple[Any, ...],
        captures: _Captures | None,
        key: bytes,
        objects: list[Any],
        is_forced: bool,
    ) -> Any:
        """A first call finds the lines that run. The next one has its pattern made before it, and is captured."""
        module, args, kwargs = roots
        obstacle = None
        if captures is None and self._survey is not None:
            try:
                self._add_pattern(self._survey, hook, roots)
                captures, key, _, objects = self._match(self._known[:1], roots)
                obstacle = None if captures else "can reach a sparse, nested or named tensor, or changing settings"
            except Obstacle as error:
                obstacle = str(error)
        watcher, name = Watcher(hook), None
        try:
            _C.begin_observing(*((captures.may_ask, objects, captures.pattern.tensors) if captures else (True,)))
            if obstacle:
                _C.note_obstacle(obstacle)
            result = watcher.run(module, args, kwargs)
            name = type(module).__name__
            if _C.is_in_op() is None:
                for inner in watcher.obstructed:
                    site_of(inner, is_forced)._back_off(None, is_refused=True)
                return result
            if captures is None or not captures.pattern.survey.covers(watcher.survey):
                self._survey = watcher.survey
                if captures is not None:
                    captures.is_too_narrow = True
                    captures.by_key.clear()
                    self._survey.add(captures.pattern.survey)
                self._back_off(None)
            else:
                self._capture(captures, key, objects, result, is_forced)
            return result
        finally:
            # Without a name the call has raised an exception.
            if _C.end_observing(name) or name is None:
                self._back_off(captures, is_refused=name is not None)

    def _capture(self, captures: _Captures, key: bytes, objects: list[Any], result: Any, is_forced: bool) -> None:
        try:
            made = capture(captures.pattern, objects, result)
        except Obstacle as error:
            return _C.note_obstacle(str(error))
        if made is None:
            return None
        pays = is_forced or made.ops >= max(_MIN_OPS, len(captures.pattern.checks) / _CHECKS_PER_OP)
        captures.by_key[key] = made if pays else None
        captures.layouts.add(self._last_layouts)
        if pays:
            captures.ops += made.ops
        else:
            self._back_off(captures, is_refused=True)
        return None
