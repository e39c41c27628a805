"""A second stream that copies, on CUDA or in the simulator. Its waits pass no guard, like those made in C++."""

import os

import torch

import bide


class SideStream:
    """Fills the rows of `ring` from the rows of `feed`, late."""

    def __init__(self, ring, feed):
        self.ring, self.feed = ring, feed
        self.addresses = ring.data_ptr(), feed.data_ptr()
        self.stream = torch.cuda.Stream() if ring.is_cuda else None
        self.simulated = ring.is_cpu and "BIDE_SIMULATE_GPU" in os.environ and bide._C.in_scope()

    def follow_main(self):
        if self.stream:
            self.stream.wait_stream(torch.cuda.current_stream())
        elif self.simulated:
            bide.sync()

    def copy(self, row, source, delay):
        """Returns an event. The simulator's copy lands after `delay` launches or, if that is -1, when it must."""
        if self.stream:
            with torch.cuda.stream(self.stream):
                torch.cuda._sleep(200_000 * (delay % 16))
                self.ring.data[row].copy_(self.feed[source])
                return self.stream.record_event()
        if not self.simulated:
            self.ring.data[row].copy_(self.feed[source])
            return None
        size = self.ring[0].nbytes
        bide._C.simulated_copy(1, self.addresses[0] + row * size, self.addresses[1] + source * size, size, delay)
        return bide._C.simulated_record(1)

    def wait(self, event):
        if self.stream:
            torch._C._CudaEventBase.wait(event, torch.cuda.current_stream())
        elif self.simulated:
            bide._C.simulated_wait(0, event)

    def synchronize(self):
        if self.stream:
            self.stream.synchronize()
        elif self.simulated:
            bide._C.simulated_synchronize(bide._C.simulated_record(1))

    def __del__(self):
        self.synchronize()
