"""A real ragged batch through a trained model, forward and backward, on the Triton kernels and on the torch backend.

Triton settles on its interpreter when it is first imported, so on a CPU this runs in a process of its own.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from chvit.cli.demo import experiment, scene
from chvit.trained.loading import load
from chvit_kernels import BackendError, use_backend

_KEPT = (12, 1, 7, 4)


def compare(checkpoint: Path, device: torch.device) -> dict[str, Any]:
    """The largest gaps between the backends, each relative to the largest value; or why Triton cannot run."""
    model, (_, test) = load(checkpoint).to(device), scene.load()
    picked = torch.linspace(0, len(test.labels) - 1, len(_KEPT)).long()
    images, labels = test.images[picked].to(device), test.labels[picked].to(device)
    mask = torch.cat([experiment.subsets(1, kept) for kept in _KEPT])
    results = []
    for backend in "triton", "torch":
        try:
            with use_backend(backend):
                features = model(images, mask=mask)
        except BackendError as error:
            return {"skipped": str(error)}
        grads = torch.autograd.grad(F.cross_entropy(model.head(features), labels), list(model.parameters()))
        results.append((features.detach(), torch.cat([grad.flatten() for grad in grads])))
    gaps = [((a - b).abs().max() / b.abs().max()).item() for a, b in zip(*results, strict=True)]
    return {"channels": list(_KEPT), "features": gaps[0], "gradients": gaps[1]}


def compare_interpreted(checkpoint: Path) -> dict[str, Any]:
    package = str(Path(__file__).parents[3])  # This very chvit, installed or not.
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), package]))
    command = [sys.executable, "-P", "-m", __name__, str(checkpoint)]
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": path}
    return json.loads(
        subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1]
    )


if __name__ == "__main__":
    print(json.dumps(compare(Path(sys.argv[1]), torch.device("cpu"))))
