"""Makes a module of random statements, and a loop that calls it as its arguments or its state change."""

from random_programs.generator import DTYPES, SIZES, Generator
from random_programs.program import tensors_of

# A tensor of Python's data would keep the call from being captured.
INTS = "ints = lambda *values: torch.stack([torch.full((), n, device=device) for n in (0, *values)])[1:]"


class ModuleGenerator(Generator):
    def define_module(self, inputs):
        start = len(self.draft.statements)
        for _ in range(self.rng.randint(5, 20)):
            self.add_statement()
        body = [statement for statement in self.draft.statements[start:] if not statement.startswith("rough")]
        made = [name for name in tensors_of(self.draft.variables) if name not in inputs] or ["a"]
        kept, results = self.pick(*made), ", ".join(self.rng.sample(made, min(len(made), 4)))
        lines = [
            "def forward(self, a, b):",
            "c = self.c",
            INTS,
            self.pick("pass", "pass", "a = a.clone() if (whole(a).sum() > -8) else a", "c = c + 1 if b.any() else c"),
            *body,
            f"before, self.kept = self.kept, {kept}",
            f"return {results}, before, (a * self.factor if self.training else b * factor)",
        ]
        source = "\n    ".join(lines)
        self.draft.add(
            f"exec({source!r}, globals()); model = type('Model', (torch.nn.Module,), {{'forward': forward}})()"
        )
        self.draft.add("model.c, model.kept, model.factor, factor = c, None, 2, 3")

    def program(self):
        shape, dtype = [self.pick(*SIZES[:12]) for _ in range(self.pick(1, 2, 2, 3))], self.pick(*DTYPES)
        inputs = {"a": (shape, dtype), "b": (shape, dtype), "c": (shape, self.pick(*DTYPES))}
        self.add_inputs(inputs, aliasing=0)
        self.define_module(inputs)
        for step in range(self.rng.randint(10, 16)):
            changes = step > 5 and self.rng.random() < 0.4
            change = self.pick("sizes", "aliasing", "state", "read") if changes else None
            shape[0] += change == "sizes"
            self.add_inputs(inputs, aliasing=0.7 if change == "aliasing" else 0)
            self.draft.add("model.c = c")
            if change == "state":
                self.draft.add(self.pick("model.train(not model.training)", "model.factor += 1", "factor -= 1"))
            self.draft.add("seen.append((model(a, b), a, b, c))")
            self.maybe_interrupt(1 if change == "read" else 0.1)
        return self.draft.statements


def generate_module(seed):
    return ModuleGenerator(seed).program()
