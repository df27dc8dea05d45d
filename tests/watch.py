"""Watch every tensor operation of a block of code."""

import torch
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
