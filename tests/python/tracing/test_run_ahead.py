"""On a GPU, a graph whose sizes keep changing runs op by op while it is still being recorded."""

import contextlib
import copy
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bide
from harness import EXACT, assert_same, programs_built, whole
from side_stream import SideStream

pytestmark = pytest.mark.threads

ROWS = range(9, 21)
# With so many distinct calls, a few steps do not pay for a compile.
OPS = [torch.sin, torch.cos, torch.tanh, torch.sigmoid, torch.erf, torch.atan, torch.abs, torch.neg, torch.asinh]


def chain(x):

    for columns in (7, 6, 5, 4):
        x = x[:, :columns]
        for op in OPS:
            x = op(x)
    return x


def wait_for_ops_ahead(count):
    deadline = time.monotonic() + 60
    while bide._C.in_scope() and bide.metrics()["ops_ahead"] < count:  # Another thread runs them.
        assert time.monotonic() < deadline


def test_ops_run_before_the_flush_and_only_once(gpu):
    data = gpu.sample(ROWS[-1] + 1, 8)
    total, want = torch.zeros(4, device=gpu.device), sum(chain(data[:rows]).sum(0) for rows in ROWS)
    with gpu.scope(compile="auto"):
        for rows in ROWS:
            bide.sync()
            bide.reset_metrics()
            total += chain(data[:rows]).sum(0)
            result = chain(data[:rows])
        wait_for_ops_ahead(64)
        assert bide.metrics()["flushes"] == 0
    assert (programs_built(), sum(bide.metrics()["fallback_ops"].values())) == (0, bide.metrics()["recorded_ops"])
    torch.testing.assert_close((total, result), (want, chain(data[: ROWS[-1]])), **EXACT)


def test_a_loop_that_keeps_its_sizes_does_not(gpu):
    x = gpu.sample(9, 8)
    with gpu.scope(compile="auto"):
        sums = [chain(x).sum().item() for _ in range(6)]
    assert (bide.metrics()["ops_ahead"], programs_built() > 0) == (0, True)
    assert sums == pytest.approx([chain(x).sum().item()] * 6, rel=1e-4)


@pytest.mark.parametrize("updates", [False, True])
def test_a_program_takes_over_once_the_work_has_paid_for_it(gpu, updates):
    data, calls, sums = gpu.sample(70, 8), torch.zeros(2, device=gpu.device), []
    want = [chain(data[:rows] * 2).sum().item() for rows in range(9, 70)]
    with gpu.scope(compile="auto"):
        while bide.metrics()["kernel_launches"] < 20:
            assert len(sums) < 10_000
            if updates:
                calls += 1
            result = chain(data[: 9 + len(sums) % len(want)] * 2).sum()
            wait_for_ops_ahead(int(len(sums) == 12))
            sums.append(result.item())
    assert sums == pytest.approx([want[step % len(want)] for step in range(len(sums))], rel=1e-4)
    assert calls.tolist() == [updates * len(sums)] * 2


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(10, 8), nn.BatchNorm1d(8), nn.Linear(4, 5)

    def forward(self, tokens):
        x = self.norm(self.table(tokens))
        # The CPU's random ops run eagerly, and so end the graph.
        return self.head(chain(F.dropout(x, 0.25, x.is_cuda)))


@pytest.mark.parametrize("bad_rows", [None, 18])
def test_training_gives_eagers_bits_and_skips_a_bad_batch(gpu, bad_rows):
    def train(model, scope):
        torch.manual_seed(0)
        optimizer, skipped = torch.optim.Adam(model.parameters(), 0.01, foreach=True), []
        with scope:
            for rows in ROWS:
                tokens = torch.arange(rows, device=gpu.device) % 10
                try:
                    scores = model(tokens)
                    if rows == bad_rows and not bide._C.in_scope():
                        raise IndexError  # It would end eager's CUDA context.
                    loss = F.cross_entropy(scores, tokens % 5 + (7 if rows == bad_rows else 0))
                    loss.backward()
                    wait_for_ops_ahead(int(rows == ROWS[-1]))
                    optimizer.step()
                    loss.item()
                except IndexError:
                    skipped.append(rows)
                optimizer.zero_grad()
        return skipped, model.state_dict(), optimizer.state_dict()["state"]

    model = Network().to(gpu.device)
    want = train(copy.deepcopy(model), contextlib.nullcontext())
    torch.testing.assert_close(train(model, gpu.scope(compile="auto")), want, **EXACT)
    assert want[0] == [bad_rows] * bool(bad_rows)


@torch.library.custom_op("run_ahead::tally", mutates_args=["counts"])
def tally(x: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    counts += 1
    if len(x) == 18:
        raise ValueError("eighteen rows")
    return x + 1


@tally.register_fake
def _(x, counts):
    return torch.empty_like(x)


def test_an_error_at_a_call_leaves_the_updates_before_it_applied_once(gpu):
    def run(data, counts, total):
        failed = []
        for rows in [*range(9, 18), 18, 18, 19]:
            try:
                total += chain(tally(chain(data[:rows]).repeat(1, 2), counts)).sum(0)
                total.tolist()
            except ValueError:
                failed.append(rows)
        return failed, counts.tolist(), total.tolist()

    data, state = gpu.sample(20, 8), torch.zeros(2, 4, device=gpu.device)
    want = run(data, *(row.clone() for row in state))
    with gpu.scope(compile="auto"):
        assert run(data, *(row.clone() for row in state)) == want
    assert want[:2] == ([18, 18], [12] * 4)


def test_dropped_temporaries_are_freed_on_the_way(gpu):
    data = gpu.sample(300_000, 8)
    with gpu.scope(compile="auto"):
        for rows in range(len(data) - 5, len(data)):
            bide.sync()
            if data.is_cuda:
                torch.cuda.reset_peak_memory_stats()
            bide.reset_metrics()
            before = bide.memory_stats(gpu.device)["live_bytes"]
            result = chain(data[:rows]).amax(0)
        wait_for_ops_ahead(32)
        assert bide.memory_stats(gpu.device)["peak_bytes"] - before < 5 * data.nbytes
    assert_same(result, chain(data[:rows]).amax(0), **EXACT)


def test_rows_are_read_only_after_the_wait_for_another_stream(gpu):
    def run(ring, feed, data):
        side, results = SideStream(ring, feed), []
        for rows in ROWS:
            side.follow_main()
            arrived = side.copy(0, rows % 4, -1)
            x = chain(data[:rows]).repeat(1, 2)
            wait_for_ops_ahead(int(rows == ROWS[-1]))
            side.wait(arrived)
            results.append(chain(x + ring[0]).tolist())
        return results

    gpu.compare(run, torch.zeros(4, 8), whole(4, 8), whole(ROWS[-1], 8), compile="auto")


def test_threads_record_such_graphs_at_once(gpu):
    def run(data):
        def work(first):
            return [chain(data[first : first + rows]).tolist() for rows in ROWS]

        alone = work(0)
        result = chain(data[:25])
        wait_for_ops_ahead(1)
        with ThreadPoolExecutor(3) as pool:
            return alone, result, list(pool.map(work, range(3)))

    gpu.compare(run, gpu.sample(30, 8), compile="auto", **EXACT)


def test_a_setting_that_changes_while_ops_run_ahead_reaches_none_of_them(gpu):
    library = torch.backends.cudnn if gpu.device == "cuda" else torch.backends.mkldnn

    def run(data, weight):
        results = []
        for step in range(400):
            x = chain(data[: 9 + step % 12]).view(-1, 4, 1, 1).repeat(1, 4, 2, 2)
            for _ in range(10):
                x = F.conv2d(x, weight, padding=2)
            # So that the change meets the other thread at all sorts of places.
            until = time.perf_counter() + step % 50 * 2e-5
            while time.perf_counter() < until:
                pass
            with library.flags(enabled=False, allow_tf32=None):
                results.append(x.cpu().numpy().tobytes())
        return results

    data, weight = gpu.sample(21, 8), gpu.sample(16, 16, 5, 5) / 8
    want = run(data, weight)
    with gpu.scope(compile="auto"):
        got = run(data, weight)
    assert [step for step in range(len(want)) if got[step] != want[step]] == []
    assert bide.metrics()["ops_ahead"] > 0
