"""Lets FSDP order its streams without ending the graph.

An event that is recorded while ops are pending misses them, so any other event flushes first. FSDP's reach their
waits only by the methods that are guarded here, and its streams get work only through PyTorch.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch

from bide import _C

_Function = Callable[..., Any]

REASON = "a stream or an event was used"
_KNOWN_CODE = "torch.distributed.fsdp._fully_shard."


class _Postponed(NamedTuple):
    record: _Function
    stream: Any
    # Of the tracer, after the last op that the event misses.
    position: int


# On the event itself, since a weak reference to one outlives it.
_NOTE = "_bide_postponed"


def _is_known_code(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__") == "torch.cuda.streams":
        frame = frame.f_back
    return frame is not None and str(frame.f_globals.get("__name__")).startswith(_KNOWN_CODE)


def _lookup(event: Any) -> _Postponed | None:
    return None if torch.compiler.is_dynamo_compiling() else getattr(event, _NOTE, None)


def _record_again(event: Any, postponed: _Postponed) -> None:
    """Its ops have been launched by now, and its stream comes after them."""
    delattr(event, _NOTE)
    postponed.record(event, postponed.stream)


def _before_wait(event: Any, stream: Any) -> None:
    if (postponed := _lookup(event)) is None:
        return
    waiter = torch.cuda.current_stream() if stream is None else stream
    if not _C.follow_pending_ops(waiter.device_index, waiter.stream_id, postponed.position):
        _record_again(event, postponed)


def records(original: _Function) -> _Function:
    def guarded(event: Any, stream: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(event, stream)
        vars(event).pop(_NOTE, None)
        position = None
        if _is_known_code(sys._getframe(1)):
            stream = torch.cuda.current_stream() if stream is None else stream
            position = _C.postpone_event(stream.device_index, stream.stream_id)
        if position is None:
            _C.sync(False, REASON)
        else:
            setattr(event, _NOTE, _Postponed(original, stream, position))
        return original(event, stream)

    return guarded


def is_waited_for(original: _Function) -> _Function:
    def guarded(event: Any, stream: Any = None) -> Any:
        _before_wait(event, stream)
        return original(event, stream)

    return guarded


def waits_for(original: _Function) -> _Function:
    def guarded(stream: Any, event: Any) -> Any:
        _before_wait(event, stream)
        return original(stream, event)

    return guarded


def is_seen_by_host(original: _Function) -> _Function:
    def guarded(event: Any) -> Any:
        if (postponed := _lookup(event)) is not None:
            _C.sync(False, REASON)
            _record_again(event, postponed)
        return original(event)

    return guarded
