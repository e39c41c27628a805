"""Makes a random program from a seed.

Every value that a later op may read is exact, so a rounding difference can never flip a comparison or an index:
- sums take whole numbers, and math functions feed nothing;
- no op tells the two zeros apart, since maximum and clamp may return either;
- computed indices are reduced into range, since a bad one is reported late.
"""

import random

import torch

from random_programs.definedness import Draft
from random_programs.program import tensors_of

DTYPES = [torch.float32] * 5 + [torch.int64] * 2
DTYPES += [torch.float64, torch.bfloat16, torch.float16, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
SIZES = [1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 8, 16, 33, 70] * 2 + [0]
MOST_ELEMENTS = 3000


class Generator:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.draft = Draft()
        self.names = (f"v{number}" for number in range(10**6))

    def pick(self, *choices):
        return self.rng.choice(choices)

    def tensor(self, accepts=lambda tensor: True):
        """A name and its tensor, more often a recent one. If none is acceptable, the statement is likely refused."""
        tensors = list(tensors_of(self.draft.variables).items())
        tensors = [item for item in tensors if accepts(item[1])] or tensors
        return tensors[-1 - int(len(tensors) * self.rng.random() ** 1.5)]

    def with_dim(self):
        name, x = self.tensor(lambda x: x.dim() > 0)
        dim = self.rng.randrange(max(x.dim(), 1))
        return name, x, dim, x.size(dim) if x.dim() else 1

    def partner(self, x):
        """A tensor that broadcasts to x."""

        def fits(y):
            return y.dim() <= x.dim() and all(m in (1, n) for m, n in zip(y.shape[::-1], x.shape[::-1], strict=False))

        return self.tensor(fits)[0]

    def number(self, x):
        return self.pick(0, 1, 2, 3, -1, 7, *([0.5, -0.3, 1e-3, 2.5] if x.is_floating_point() else []))

    def operand(self, x):
        return self.partner(x) if self.rng.random() < 0.7 else self.number(x)

    def shuffled(self, count):
        return self.rng.sample(range(count), count)

    # Each of these returns an expression.

    def view(self):
        a, x, dim, size = self.with_dim()
        start, stop = sorted(self.rng.randint(0, size) for _ in range(2))
        shape = [self.rng.randint(1, 4) for _ in range(self.rng.randint(1, 3))]
        strides = [self.rng.randint(0, 7) for _ in shape]
        before = ":, " * dim
        return self.pick(
            f"{a}[{before}{start}:{stop + 1}]",
            f"{a}[{before}{start // 2}::{self.pick(1, 2, 3)}]",
            f"{a}[{before}:-1]",
            f"{a}.select({dim}, {self.rng.randrange(max(size, 1))})",
            f"{a}.permute({self.shuffled(x.dim())})",
            f"{a}.transpose({dim}, -1)",
            f"{a}.reshape({[x.size(d) for d in self.shuffled(x.dim())]})",
            f"{a}.flatten()",
            f"{a}.unflatten({dim}, ({self.pick(2, 4)}, -1))",
            f"{a}.unsqueeze({dim})",
            f"{a}.expand(2, *{a}.shape)",
            f"{a}.diagonal({self.pick(-1, 0, 1)})",
            f"{a}.unfold({dim}, 2, {self.pick(1, 2, 3)})",
            f"{a}.chunk(2, {dim})[-1]",
            f"{a}.as_strided({shape}, {strides}, {self.rng.randint(0, 5)})",
            f"{a}.detach()",
        )

    def pointwise(self):
        a, x = self.tensor()
        b, c, either = self.partner(x), self.partner(x), self.operand(x)
        integral = [f"{a} // {self.pick(2, 3, -3)}", f"{a} % 5", f"{a} ^ {b}", f"~{a}", f"{a} & {either}"]
        return self.pick(
            *(f"{a} {op} {either}" for op in ("+", "-", "*", self.pick("<", ">=", "==", "!="))),
            f"{either} - {a}",
            f"{a} / {b}.abs()",
            f"{a} / {self.pick(2, 3, 0.7)}",
            f"torch.{self.pick('maximum', 'minimum', 'logical_and')}({a}, {b})",
            f"{a}.{self.pick('neg', 'abs', 'relu', 'floor', 'sign', 'isnan', 'clone', 'contiguous')}()",
            f"{a}.clamp(1, {self.pick(2, 5)})",
            f"torch.where({b} > 0, {a}, {c})",
            f"{a}.masked_fill({b} < 1, {self.number(x)})",
            f"whole({a}).add(whole({b}), alpha=3)",
            f"{a}.to({self.pick(*DTYPES)})",
            f"whole({a}).abs().to({self.pick(*DTYPES)})",
            *([] if x.is_floating_point() else integral),
        )

    def reduction(self):
        a, x, dim, _ = self.with_dim()
        dims = sorted(self.shuffled(x.dim())[: self.rng.randint(1, 3)])
        keep = self.pick("", ", keepdim=True")
        summable = f"whole({a})" if x.is_floating_point() else a
        return self.pick(
            f"{summable}.sum({dims}{keep})",
            f"{summable}.sum({dim}{keep})",
            f"{summable}.sum()",
            f"{a}.{self.pick('amax', 'amin')}({dims}{keep})",
            f"{a}.{self.pick('argmax', 'argmin', 'any', 'all')}({dim}{keep})",
            f"{a}.max({dim}{keep})[{self.pick(0, 1)}]",
            f"{a} - {a}.amax({dim}, keepdim=True)",
        )

    def movement(self):
        a, x, dim, size = self.with_dim()
        b, _ = self.tensor(lambda y: y.shape == x.shape)
        some = f"ints({', '.join(str(self.rng.randrange(max(size, 1))) for _ in range(self.rng.randint(0, 5)))})"
        computed = f"whole({b}).long() % {a}.size({dim})"
        return self.pick(
            f"torch.{self.pick('cat', 'stack')}([{a}, {b}], {dim})",
            f"{a}.flip({dim})",
            f"{a}.roll({self.pick(-1, 2)}, {dim})",
            f"{a}.{self.pick('triu', 'tril')}({self.pick(-1, 0, 1)})",
            f"torch.nn.functional.pad({a}, (1, {self.pick(-1, 0, 2)}))",
            f"{a}.index_select({dim}, {some})",
            f"{a}[{':, ' * dim}{some} - {self.pick(0, size)}]",
            f"{a}.gather({dim}, {computed})",
            f"whole({a}).scatter_add({dim}, {computed}, whole({b}))",
            f"torch.{self.pick('zeros', 'ones')}_like({a})",
            f"torch.arange({size}, device=device)",
        )

    def eager_kernel(self):
        a, x, dim, _ = self.with_dim()
        return self.pick(
            f"whole({a}) @ whole({a}).mT",
            f"whole({a}).cumsum({dim})",
            f"{a}.sort(dim={dim}, stable=True)[{self.pick(0, 1)}]",
            f"torch.rand({tuple(x.shape)}, device=device)",
        )

    def write(self):
        a, x = self.tensor()
        b, either = self.partner(x), self.operand(x)
        out, _ = self.tensor(lambda y: y.shape == x.shape)
        return self.pick(
            *(f"{a}.{op}_({either})" for op in ("add", "sub", "mul")),
            f"{a}.copy_({b})",
            f"{a}.copy_({b} * 2)",
            f"{a}.fill_({self.number(x)})",
            f"{a}.{self.pick('zero', 'neg', 'abs', 'relu')}_()",
            f"{a}.masked_fill_({b} > 0, {self.number(x)})",
            f"torch.{self.pick('add', 'mul', 'maximum', 'lt')}({a}, {b}, out={out})",
        )

    def indexed_write(self):
        a, x, dim, size = self.with_dim()
        distinct = f"ints({', '.join(map(str, self.shuffled(size)[:4]))})"
        source = f"{a}.narrow({dim}, 0, {min(size, 4)}) * 2"
        return self.pick(
            f"{a}.index_fill_({dim}, {distinct}, {self.number(x)})",
            f"{a}.index_copy_({dim}, {distinct}, {source})",
            f"{a}.index_add_({dim}, {distinct}, {source})",
            f"{a}[{':, ' * dim}{distinct}] = {source}",
            f"{a}[{':, ' * dim}1:] = {a}[{':, ' * dim}:-1].clone()",
        )

    def inexact(self):
        a, _, dim, _ = self.with_dim()
        calls = ["exp()", "tanh()", "sigmoid()", f"mean({dim})", f"softmax({dim})", f"log_softmax({dim})"]
        return f"rough.append(whole({a}).{self.pick(*calls)})"

    def add_statement(self):
        kinds = {self.view: 6, self.pointwise: 7, self.reduction: 3, self.movement: 3, self.eager_kernel: 1}
        kinds |= {self.write: 6, self.indexed_write: 2, self.inexact: 1}
        (kind,) = self.rng.choices(list(kinds), list(kinds.values()))
        text = kind()
        if kind in (self.write, self.indexed_write, self.inexact):
            error = self.draft.add(text)
        else:
            name = next(self.names)
            error = self.draft.add(f"{name} = {text}")
            if not error and self.draft.variables[name].numel() > MOST_ELEMENTS:
                self.draft.add(f"del {name}")
        # These kinds fail for shapes, dtypes or overlap, never for values, so they must fail at the call.
        if isinstance(error, RuntimeError) and kind in (self.write, self.pointwise) and self.rng.random() < 0.3:
            self.draft.add(f"seen.append(error_of(lambda: {text}))")

    def maybe_interrupt(self, rate):
        if self.rng.random() < rate:
            a, _ = self.tensor()
            reads = [f"seen.append({a}.tolist())", f"seen.append({a}.flatten()[-1].item())", f"{a}.data_ptr()"]
            self.draft.add(self.pick(*reads, f"seen.append({a}.cpu())", "bide.sync()", "bide.sync(wait=True)"))

    def add_inputs(self, inputs, aliasing):
        for number, (name, (shape, dtype)) in enumerate(inputs.items()):
            twins = [other for other in list(inputs)[:number] if inputs[other] == (shape, dtype)]
            fresh = f"data({self.rng.randrange(1000)}, {shape}, {dtype})"
            if twins and self.rng.random() < aliasing:
                twin = self.pick(*twins)
                both = f"data({self.rng.randrange(1000)}, {[shape[0] + 1, *shape[1:]]}, {dtype})"
                overlapping = f"{twin}, {name} = (lambda x: (x[:-1], x[1:]))({both})"
                self.draft.add(self.pick(f"{name} = {twin}", f"{name} = {twin}.detach()", overlapping))
            else:
                self.draft.add(f"{name} = {fresh}")

    def end_round(self, inputs):
        """Changes which results are alive when the graph runs."""
        dropped = self.pick(0, 0.5, 0.8)
        for name in tensors_of(self.draft.variables):
            if name not in inputs and self.rng.random() < dropped:
                self.draft.add(f"del {name}")
        self.draft.add(f"seen.append({self.tensor()[0]})")
        self.draft.add("bide.sync()")

    def make_inputs(self):
        shape = [self.pick(*SIZES) for _ in range(self.pick(1, 2, 2, 2, 3, 3, 4))]
        while torch.Size(shape).numel() > MOST_ELEMENTS // 3:
            shape.pop()
        dtype = self.pick(*DTYPES)
        smaller = [self.pick(size, 1) for size in shape[self.rng.randint(0, len(shape)) :]]
        inputs = {"a": (shape, dtype), "b": (shape, dtype), "c": (self.pick(shape, smaller), self.pick(*DTYPES))}
        self.add_inputs(inputs, aliasing=0.2)
        return shape, inputs

    def program_over_lengths(self):
        """Each graph has the same statements another number of times."""
        _, inputs = self.make_inputs()
        start = len(self.draft.statements)
        for _ in range(self.rng.randint(4, 14)):
            self.add_statement()
        carried = self.tensor(lambda x: x.shape == self.draft.variables["a"].shape)[0]
        self.draft.add(f"a = (whole(a) - whole({carried})).abs().to(a.dtype).contiguous()")
        body = self.draft.statements[start:]
        for length in self.rng.sample(range(8, 18), 8):
            self.add_inputs(inputs, aliasing=0)
            self.draft.add("bide.sync(); a, b = a.clone(), b.clone()")
            for statement in body * length:
                self.draft.add(statement)
            self.end_round(inputs)
        return self.draft.statements

    def program(self):
        shape, inputs = self.make_inputs()
        body = []
        interruptions = self.pick(0, 0.05, 0.2)
        for _ in range(self.rng.randint(4, 30)):
            start = len(self.draft.statements)
            self.add_statement()
            body += self.draft.statements[start:]
            self.maybe_interrupt(interruptions)
        self.end_round(inputs)

        # A repeat meets the nodes and programs of the rounds before it, with other values, aliasing or sizes.
        for _ in range(self.pick(0, 0, 1, 2, 3)):
            if self.rng.random() < 0.2:
                shape[0] += 1
            if self.rng.random() < 0.7:
                self.add_inputs(inputs, aliasing=0.5)
            for statement in body:
                self.draft.add(statement)
                self.maybe_interrupt(interruptions / 2)
            self.end_round(inputs)
        return self.draft.statements


def generate(seed):
    return Generator(seed).program()


def generate_over_lengths(seed):
    return Generator(seed).program_over_lengths()
