"""Watch every tensor operation of a block of code."""

from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Largest(TorchDispatchMode):
    """The most entries in any dense array that an operation returned, forward or backward."""

    entries = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        out = operation(*args, **kwargs or {})
        for one in tree_leaves(out):
            if isinstance(one, torch.Tensor) and one.layout == torch.strided:
                self.entries = max(self.entries, one.numel())
        return out


class Called(TorchFunctionMode):
    """How often each of PyTorch's functions and registered operations was called from Python, by name."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.counts[function.__name__] += 1
        return function(*args, **kwargs or {})
