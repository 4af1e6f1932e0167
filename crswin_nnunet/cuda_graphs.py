"""Replays a function of tensors as a CUDA graph, which costs one launch however many kernels it has.

All graphs of a process share one stream and one memory pool, so that several shapes need the memory of the largest.
That is safe because they replay one at a time and their outputs are copied at once. They are also released together,
because destroying one graph frees the cuBLAS workspace that the others on its stream use (PyTorch 2.14).
"""

import contextlib
import functools
import gc
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Result = TypeVar("Result")


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any


_captures: dict[tuple[Any, ...], _Capture] = {}  # by the identity of the function and the signature of its arguments


def release_graphs() -> None:
    """Free all graphs and their memory. Each function captures again on its next call."""
    _captures.clear()


class GraphedFunction(Generic[Result]):
    """Captures ``function`` once for each signature of its arguments, and then replays it.

    Args:
        function: Takes CUDA tensors, lists of them, or hashable constants. Capturing runs it several times.
        state: All other tensors that ``function`` uses, such as weights and buffers. A graph holds their addresses,
            so it is captured again if one of them has moved.
    """

    def __init__(self, function: Callable[..., Result], state: Iterable[Tensor]) -> None:
        self._function = function
        self._state = list(state)
        self._addresses: list[int] = []
        weakref.finalize(self, release_graphs)

    def __call__(self, *arguments: Any) -> Result:
        if (addresses := [tensor.data_ptr() for tensor in self._state]) != self._addresses:
            self._addresses = addresses
            release_graphs()
        leaves = tree_leaves(arguments)
        key = (id(self), *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves))
        if key not in _captures:
            with _restore_buffers(self._state):
                _captures[key] = _capture_graph(self._function, arguments)
        capture = _captures[key]
        for static_input, tensor in zip(capture.inputs, _list_tensors(leaves), strict=True):
            static_input.copy_(tensor)
        capture.graph.replay()
        return tree_map_only(Tensor, Tensor.clone, capture.outputs)


@contextlib.contextmanager
def forbid_synchronization() -> Iterator[None]:
    """Raise ``RuntimeError`` from any operation in the block that makes the host wait for the GPU."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


@contextlib.contextmanager
def _restore_buffers(state: list[Tensor]) -> Iterator[None]:
    """Undo what the warm-up passes add to running statistics."""
    copies = [(tensor, tensor.clone()) for tensor in state if not tensor.requires_grad]
    yield
    for tensor, original in copies:
        tensor.copy_(original)


def _list_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _capture_graph(function: Callable[..., Any], arguments: tuple[Any, ...]) -> _Capture:
    gc.collect()  # No graph may be destroyed during a capture.
    arguments = tree_map_only(Tensor, Tensor.clone, arguments)
    inputs = _list_tensors(arguments)
    device = inputs[0].device
    stream = _get_capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.random.fork_rng([device]), torch.cuda.stream(stream):
            function(*arguments)  # compiles and autotunes
            with forbid_synchronization():  # inside a capture, the same error would invalidate it
                function(*arguments)
            graph, outputs = _record_graph(functools.partial(function, *arguments), stream)
    finally:
        torch.cuda.current_stream(device).wait_stream(stream)
    return _Capture(graph, inputs, outputs)


def _record_graph(function: Callable[[], Any], stream: torch.cuda.Stream) -> tuple[torch.cuda.CUDAGraph, Any]:
    pool = next(iter(_captures.values())).graph.pool() if _captures else torch.cuda.graph_pool_handle()
    graph = torch.cuda.CUDAGraph()
    try:
        # A data loader's thread may pin memory meanwhile, which the default mode treats as an error.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            return graph, function()
    except BaseException:
        # After an invalidated capture PyTorch's allocator and generator still count as capturing. Ending the
        # allocation and recording an empty graph resets both.
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(stream.device_index, pool)
        with warnings.catch_warnings(action="ignore"), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
            pass
        del graph  # The traceback would keep it until later graphs exist.
        release_graphs()
        raise
