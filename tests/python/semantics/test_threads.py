"""Threads, forks and the end of the process, while work is pending."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import bide
from harness import run_python, whole

pytestmark = pytest.mark.threads


def test_threads_record_at_the_same_time(native):
    def work(x):
        for step in range(50):
            x = (x * 3 + 1) % 101
            if step % 10 == 0:
                x[0].item()
        return x

    def program(*xs):
        with ThreadPoolExecutor(len(xs)) as pool:
            return list(pool.map(work, xs))

    native.compare(program, *(torch.arange(16) + n for n in range(4)), compile="auto")
    native.check(lambda x: ThreadPoolExecutor(1).submit(torch.neg, x).result(), whole(16))


def test_a_forked_child_sees_pending_work_and_can_compute():
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with bide.scope("cpu", compile="always"):
        y = torch.arange(4) * 2
        child = context.Process(target=lambda: sender.send((y.tolist(), (y + 1).tolist())), daemon=True)
        child.start()
        sender.close()
        y.neg_()
        assert receiver.poll(120), "the child hangs"
        assert receiver.recv() == ([0, 2, 4, 6], [1, 3, 5, 7])
        child.join()
    assert (child.exitcode, y.tolist()) == (0, [0, -2, -4, -6])


def test_loader_workers_read_a_pending_data_set():
    with bide.scope("cpu", compile="always"):
        data = torch.utils.data.TensorDataset(torch.arange(6) * 10)
        loader = torch.utils.data.DataLoader(data, batch_size=3, num_workers=1, timeout=120)
        assert [(batch + 1).tolist() for (batch,) in loader] == [[1, 11, 21], [31, 41, 51]]


def test_a_script_may_end_with_work_pending():
    script = "import bide, torch; s = bide.scope('cpu', compile='always'); s.__enter__(); x = torch.ones(9) + 1"
    result = run_python("-c", script)
    assert (result.returncode, result.stderr) == (0, "")
