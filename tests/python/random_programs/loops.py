"""Makes a loop that gets warm and then changes, beside a second stream, other threads and lookups that fail."""

import torch

from random_programs.generator import DTYPES, SIZES, Generator

ROWS = 4


class LoopGenerator(Generator):
    def draft_body(self, shape):
        """Runs the first round, and returns its statements."""
        start = len(self.draft.statements)
        self.draft.add("side.follow_main()")
        delays = [self.pick(-1, -1, 0, 1, 3) for _ in range(ROWS - 1)]
        self.draft.add(f"arrived = [side.copy(i, (i + step) % {ROWS}, delay) for i, delay in enumerate({delays})]")
        rows = self.shuffled(ROWS - 1)
        for _ in range(self.rng.randint(8, 30)):
            before = len(self.draft.statements)
            self.add_statement()
            chance = self.rng.random()
            if chance < 0.05 and len(self.draft.statements) == before + 1:
                self.draft.statements[-1] = f"in_thread({self.draft.statements[-1]!r})"
            elif chance < 0.2 and rows:
                row = rows.pop()
                self.draft.add(f"side.wait(arrived[{row}]); {next(self.names)} = side.ring[{row}] * 2")
            elif chance < 0.3:
                self.draft.add(
                    f"side.ring[-1].copy_(side.ring[-1].flip(-1) + whole({self.partner(torch.empty(shape))}))"
                )
            elif chance < 0.36:
                self.draft.add(f"update_by_lookup({self.tensor(lambda x: x.numel() > 0)[0]}, step not in bad_steps)")
        self.draft.add("side.wait(arrived[-1]); seen.append(side.ring + 0)")
        return self.draft.statements[start:]

    def changed(self, body, inputs, shape):
        """The statements of a round that differs from those before it."""
        change = self.pick("insert", "remove", "read", "sizes", "aliasing", "bystander")
        place = self.rng.randrange(2, len(body))
        if change == "sizes":
            shape[0] += 1
        if change in ("sizes", "aliasing"):
            self.add_inputs(inputs, aliasing=0.7 if change == "aliasing" else 0)
        for number, statement in enumerate(body):
            if number == place and change == "insert":
                self.add_statement()
            if number == place and change == "read":
                self.maybe_interrupt(1)
            if number == place and change == "bystander":
                self.draft.add("bystander = start_bystander()")
            if number != place or change != "remove" or "side." in statement:
                self.draft.add(statement)
        if change == "bystander":
            self.draft.add("seen.append(bystander.result())")

    def program(self):
        shape = [self.pick(*SIZES[:12]) for _ in range(self.pick(1, 2, 2, 3))]
        dtype = self.pick(*DTYPES)
        inputs = {"a": (shape, dtype), "b": (shape, dtype), "c": (shape, self.pick(*DTYPES))}
        rounds = self.rng.randint(7, 11)
        self.draft.add(f"step, bad_steps = 0, {self.rng.sample(range(rounds), self.pick(0, 1, 2))}")
        self.draft.add(f"side = SideStream(*(whole(data(n, {[ROWS, *shape]}, torch.float32)) for n in (3, 6)))")
        self.add_inputs(inputs, aliasing=0.2)
        body = self.draft_body(list(shape))
        start = len(self.draft.statements)
        self.end_round(inputs)
        ending = self.draft.statements[start:]
        odd, renews = self.rng.randrange(rounds - 3, rounds), self.rng.random() < 0.6
        for step in range(1, rounds):
            self.draft.add(f"step = {step}")
            if renews:
                self.add_inputs(inputs, aliasing=0)
            if step == odd:
                self.changed(body, inputs, shape)
            for statement in ending if step == odd else body + ending:
                self.draft.add(statement)
        return self.draft.statements


def generate_loop(seed):
    return LoopGenerator(seed).program()
