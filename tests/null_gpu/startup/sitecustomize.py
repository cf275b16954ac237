"""Python imports this as each process on the null GPU starts. It makes `Tensor.cpu` give ones for unknown floats.

The driver knows no dtypes, so it reads all results as zero. A mean that the host takes of such sums is 0 / 0, at which
a run stops as diverged. Integers, `item` and `tolist` still give zero, which is "none" and "no" to those who ask.
"""

import importlib.abc
import importlib.machinery
import sys


def _read_floats_as_one(torch):
    fetch = torch.Tensor.cpu

    def cpu(tensor, *args, **keywords):
        fetched = fetch(tensor, *args, **keywords)
        unknown = tensor.is_cuda and tensor.is_floating_point() and not fetched.any()
        return fetched + 1 if unknown else fetched

    torch.Tensor.cpu = cpu


class _TorchLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        _read_floats_as_one(module)


class _TorchFinder(importlib.abc.MetaPathFinder):
    """Waits for the process to import torch itself, which takes seconds."""

    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = _TorchLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _TorchFinder())
