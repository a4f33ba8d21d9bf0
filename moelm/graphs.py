"""A function of no arguments, which works on tensors that stay in place, as a CUDA graph."""

import gc
from collections.abc import Callable

import torch


class Graphed:
    """The first calls run as usual, on the stream of the capture, so that all lazy set-up is done by then."""

    def __init__(self, work: Callable[[], None], device: torch.device, enabled: bool, plain_calls: int = 2) -> None:
        self.calls = 0
        self._work, self._device, self._plain_calls = work, device, plain_calls if enabled else 0
        self._stream = torch.cuda.Stream(device) if enabled else None
        self._graph: torch.cuda.CUDAGraph | None = None

    @property
    def warm(self) -> bool:
        return self.calls > self._plain_calls

    def __call__(self) -> None:
        if self._stream is None:
            self._work()
        else:
            with torch.cuda.device(self._device):
                self._on_gpu(self._stream)
        self.calls += 1

    def _on_gpu(self, stream: torch.cuda.Stream) -> None:
        if self.calls < self._plain_calls:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._work()
            torch.cuda.current_stream().wait_stream(stream)
            return
        if self._graph is None:
            graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
            gc.disable()  # Collecting an older graph during a capture would make it invalid.
            try:
                with torch.cuda.graph(graph, stream=stream):
                    self._work()
            finally:
                if collecting:
                    gc.enable()
            self._graph = graph
        self._graph.replay()
