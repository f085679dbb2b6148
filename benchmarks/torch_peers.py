"""PyTorch on an NVIDIA GPU: as most people run it, and at its best."""

from __future__ import annotations

import copy
import itertools
import sys
from contextlib import nullcontext
from unittest import mock

import torch
from checks import Outputs, Runner
from model_cache import Feeds
from torch import Tensor, nn

__all__ = ["Replay", "configure", "eager", "optimised", "plain"]

DEVICE = "cuda"
DTYPES = {"fp32": torch.float32, "fp16": torch.float16}


def configure() -> None:
    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch sees no CUDA device")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    # TF32 keeps 10 bits of each factor, so it is not fp32 arithmetic.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False


def plain(module: nn.Module, precision: str) -> nn.Module:
    return copy.deepcopy(module).to(DEVICE, DTYPES[precision])


def optimised(module: nn.Module, precision: str) -> nn.Module:
    """With each batch norm folded into the convolution declared just before it, and channels last for fp16."""
    module = copy.deepcopy(module)
    for parent in list(module.modules()):
        for (first, convolution), (second, norm) in itertools.pairwise(list(parent.named_children())):
            if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, first, nn.utils.fuse_conv_bn_eval(convolution, norm))
                setattr(parent, second, nn.Identity())
    module = module.to(DEVICE, DTYPES[precision])
    return module.to(memory_format=_layout(module, precision))


def _layout(module: nn.Module, precision: str) -> torch.memory_format:
    """A transformer's one convolution cuts patches, and gains nothing from channels last."""
    convolutions = sum(isinstance(each, nn.Conv2d) for each in module.modules())
    return torch.channels_last if precision == "fp16" and convolutions > 1 else torch.contiguous_format


def eager(module: nn.Module, feeds: Feeds, precision: str) -> Runner:
    def run() -> Outputs:
        inputs = [_cast(torch.from_numpy(array).to(DEVICE), precision) for array in feeds.values()]
        return [module(*inputs).float().cpu().numpy()]

    return run


class Replay:
    """A module captured as a CUDA graph. Casts and changes of layout are inside the graph.

    Its kernels are eager PyTorch's, or with `compiled` those of torch.compile.
    """

    def __init__(self, module: nn.Module, feeds: Feeds, precision: str, compiled: bool = False) -> None:
        self._module, self._precision = module, precision  # The graph holds only the weights' addresses.
        self._arrays = list(feeds.values())
        self._inputs = [torch.from_numpy(array).to(DEVICE, copy=True) for array in self._arrays]
        self._layout = _layout(module, precision)
        forward = torch.compile(self._forward, dynamic=False) if compiled else self._forward
        # Seeing a trace or a capture, transformers masks attention even for pictures, which rules out flash attention.
        pictures = (
            all(each.is_floating_point() for each in self._inputs) and "transformers.masking_utils" in sys.modules
        )
        with mock.patch("transformers.masking_utils.is_tracing", lambda *_: False) if pictures else nullcontext():
            torch.cuda.synchronize()
            # cuDNN and torch.compile autotune in these runs, which they cannot do during capture.
            with torch.cuda.stream(torch.cuda.Stream()):
                for _ in range(3):
                    forward(*self._inputs)
            torch.cuda.synchronize()
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._output = forward(*self._inputs)

    def _forward(self, *given: Tensor) -> Tensor:
        dtype = DTYPES[self._precision]
        inputs = [x.to(dtype, memory_format=self._layout) if x.ndim == 4 else _cast(x, self._precision) for x in given]
        output: Tensor = self._module(*inputs)
        return output.float().contiguous()

    def __call__(self) -> Outputs:
        for tensor, array in zip(self._inputs, self._arrays, strict=True):
            tensor.copy_(torch.from_numpy(array), non_blocking=True)
        self._graph.replay()
        return [self._output.cpu().numpy()]

    def resident(self) -> None:
        self._graph.replay()
        torch.cuda.synchronize()


def _cast(tensor: Tensor, precision: str) -> Tensor:
    return tensor.to(DTYPES[precision]) if tensor.is_floating_point() else tensor
