"""A loop whose length keeps changing is served by programs for its body."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bide
from harness import LOOSE, assert_same, over_cases, whole
from side_stream import SideStream

LENGTHS = [12, 9, 15, 11, 14, 10, 13, 16, 8]


def share_op_by_op():
    metrics = bide.metrics()
    return sum(metrics["fallback_ops"].values()) / metrics["recorded_ops"]


def train(device, cell, next_state, batch_of=lambda step: 3, lengths=LENGTHS):
    """Afterwards the metrics are the last step's."""
    torch.manual_seed(0)
    table, cell = nn.Embedding(20, 8).to(device), cell(8, 8).to(device)
    parameters = [*table.parameters(), *cell.parameters()]
    optimizer, losses = torch.optim.SGD(parameters, 0.1, foreach=True), []
    for step, length in enumerate(lengths):
        tokens = torch.randint(20, (length, batch_of(step))).to(device)
        bide.sync()
        bide.reset_metrics()
        state, total = None, 0
        for x in table(tokens):
            state, output = next_state(cell, x, state)
            total = total + output.square().mean()
        total.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total.item())
    return torch.tensor(losses), [parameter.detach() for parameter in parameters]


def gru(cell, x, state):
    return (cell(x, state),) * 2


def lstm(cell, x, state):
    state = cell(x, state)
    return state, state[0]


def rnn_with_dropout(cell, x, state):
    return gru(cell, F.dropout(x, 0.25), state)


CELLS = {"gru": (nn.GRUCell, gru), "lstm": (nn.LSTMCell, lstm), "dropout": (nn.RNNCell, rnn_with_dropout)}


@over_cases(CELLS)
def test_a_cell_over_new_lengths_runs_compiled(backend, case):
    if case is CELLS["dropout"] and backend.device == "cpu":
        case = nn.RNNCell, gru  # The CPU's random ops run eagerly, and so end the graph.
    want = train(backend.device, *case)
    with backend.scope(compile="auto"):
        got = train(backend.device, *case)
    assert_same(got, want, **LOOSE)
    assert "apart from the body of a loop whose length changes" in bide.explain().full
    assert bide.metrics()["kernel_launches"] > LENGTHS[-1]


def test_its_sizes_may_change_too(native):
    arguments = (native.device, *CELLS["gru"], lambda step: 2 + step % 23, [20 + step * 7 % 31 for step in range(150)])
    want = train(*arguments)
    with native.scope(compile="auto"):
        got = train(*arguments)
    assert_same(got, want, rtol=1e-3, atol=1e-3)
    assert share_op_by_op() < 0.25


def iterate(x, length):
    for _ in range(length):
        x = (x.sin() + 1).sqrt() * 2
    return x


@pytest.mark.parametrize(("lengths", "is_served"), [([20, 30, 25], False), ([20, 30, 25, 35], True)])
def test_a_few_lengths_wait_for_programs_of_their_own(native, lengths, is_served):
    x = native.sample(16)
    with native.scope(compile="auto"):
        iterate(x, 1).tolist()
        results = [iterate(x, length).tolist() for length in lengths]
    assert (bide.metrics()["kernel_launches"] > 0) == is_served
    assert_same(torch.tensor(results), torch.stack([iterate(x, length) for length in lengths]).cpu(), **LOOSE)


def test_a_bad_index_in_a_round_stops_the_updates_after_it(backend):
    def run(scope):
        table, total, raised = torch.arange(6.0, device=backend.device), torch.zeros(2, device=backend.device), []
        with scope:
            for length, bad_round in [*((length, None) for length in LENGTHS), (17, 9), (18, None)]:
                bide.reset_metrics()
                x = torch.ones(2, device=backend.device)
                try:
                    for number in range(length):
                        if number == bad_round and not bide._C.in_scope():
                            raise IndexError  # It would end eager's CUDA context.
                        index = (x.abs() % 5).long() + (100 if number == bad_round else 1)
                        x = (table[index] * 3 + x) % 7 - 2
                        total += x
                    x.tolist()
                except IndexError:
                    raised.append(length)
        return total.tolist(), raised

    want = run(contextlib.nullcontext())
    assert_same(run(backend.scope(compile="auto")), want)
    assert want[1] == [17]
    assert bide.metrics()["kernel_launches"] > 0


def fold(x, rows, length):
    for number in range(length):
        x = (x * 3 + rows[number % len(rows)]) % 11 - 5
    return x


@pytest.mark.threads
def test_rounds_read_their_rows_only_after_the_wait_for_another_stream(backend):
    def run(ring, feed):
        side, results = SideStream(ring, feed), []
        for length in LENGTHS:
            side.follow_main()
            for arrived in [side.copy(row, (row + length) % 4, -1) for row in range(4)]:
                side.wait(arrived)
            results.append(fold(feed[0], ring, 3 * length).tolist())
        return results

    backend.compare(run, torch.zeros(4, 8), whole(4, 8), compile="auto")
    assert "a loop's body" in bide.explain().full


@pytest.mark.threads
def test_threads_run_such_loops_in_turn_and_at_once(native):
    def run(rows):
        def work(first):
            return [fold(rows[first], rows, 3 * length).tolist() for length in LENGTHS]

        with ThreadPoolExecutor(3) as pool:
            return [pool.submit(work, first).result() for first in range(2)], list(pool.map(work, range(3)))

    native.compare(run, whole(4, 8), compile="auto")
    assert "a loop's body" in bide.explain().full


def test_bodies_are_checked_and_guarded_like_any_program(native, monkeypatch, recwarn):
    monkeypatch.setenv("BIDE_GUARD", "1")
    want = train(native.device, *CELLS["gru"])
    with native.scope(compile="auto", check=True):
        got = train(native.device, *CELLS["gru"])
    assert_same(got, want, **LOOSE)
    assert bide.metrics()["kernel_launches"] > 0
    assert not recwarn
