"""Tells the programs that have one right answer from those whose result eager leaves to chance."""

import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from random_programs.program import new_variables, run

aten = torch.ops.aten


class Undefined(Exception):
    pass


def addresses(tensor):
    """Where each byte of each element lies in the storage."""
    size = tensor.element_size()
    storage = torch.arange(tensor.untyped_storage().nbytes())
    strides = [stride * size for stride in tensor.stride()]
    return storage.as_strided([*tensor.shape, size], [*strides, 1], tensor.storage_offset() * size).flatten()


def check_write(op, target, sources):
    if target.numel() == 0:
        return
    written = addresses(target)
    if len(written.unique()) < len(written):
        raise Undefined("an element is written twice")
    for source in sources:
        if source.numel() == 0 or source.untyped_storage().data_ptr() != target.untyped_storage().data_ptr():
            continue
        read = addresses(source)
        in_step = source.shape == target.shape and torch.equal(read, written)
        elementwise = torch.Tag.pointwise in op.tags or op is aten.copy_.default
        if not (in_step and elementwise) and torch.isin(read, written).any():
            raise Undefined("an element may be read before or after it is written")


def check_cast(source, dtype):
    if source.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool:
        limits = torch.iinfo(dtype)
        if not ((source.double() >= limits.min) & (source.double() < limits.max)).all():
            raise Undefined("a float is cast to an integer that cannot hold it")


def is_left_to_eager(tensor):
    """Empty tensors, and those that could be a CUDA generator's state."""
    return tensor.numel() == 0 or (tensor.dtype == torch.uint8 and tensor.numel() == 16)


class Referee(TorchDispatchMode):
    """Raises Undefined from an op that eager accepts but does not define."""

    wrote = False
    saw_eager_tensor = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        names = [argument.name for argument in op._schema.arguments if argument.is_write]
        shapes = [given[name].shape for name in names]
        if op is aten._to_copy.default:
            check_cast(args[0], kwargs.get("dtype") or args[0].dtype)
        elif op is aten.copy_.default:
            check_cast(args[1], args[0].dtype)
        self.wrote |= bool(names)
        result = op(*args, **kwargs)
        self.saw_eager_tensor |= any(map(is_left_to_eager, filter(torch.is_tensor, tree_leaves((given, result)))))
        for name, shape in zip(names, shapes, strict=True):
            if given[name].shape != shape:
                raise Undefined("resizing uncovers memory that was never written")
            others = tree_leaves([value for other, value in given.items() if other != name])
            check_write(op, given[name], filter(torch.is_tensor, others))
        return result


class Draft:
    """A well-defined program and the variables that it leaves, on the CPU."""

    def __init__(self):
        self.statements = []
        self.variables = new_variables("cpu")

    def add(self, statement):
        """Appends the statement, or returns the exception that rules it out."""
        referee = Referee()
        try:
            with referee:
                run([statement], self.variables)
        except (Undefined, AttributeError, RuntimeError, IndexError, NameError, ValueError, TypeError) as error:
            if referee.wrote:
                self.variables = run(self.statements, new_variables("cpu"))
            return error
        self.statements.append(statement)
        return None


def is_defined(statements):
    draft = Draft()
    return all(draft.add(statement) is None for statement in statements)


def is_ordinary(statements):
    """Whether nothing should fall back. Errors do, and views that might overlap themselves, and cropping to nothing."""
    with Referee() as referee:
        run(statements, new_variables("cpu"))
    return not referee.saw_eager_tensor and not re.search(
        r"error_of|lookup|in_thread|as_strided|unfold|pad\(\w+, \(1, -1\)\)", "".join(statements)
    )
