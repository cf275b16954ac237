"""The null GPU's cards, and how much of each product of cases runs on them."""

import os

import pytest
import torch

from chvit_kernels import tiles

EVERYTHING = os.environ.get("CHVIT_COMPILE_ALL") == "1"
ARCHS = sorted(int(path.stem.removeprefix("sm_")) for path in tiles.FOLDER.glob("sm_*.json"))


def cards(arch):
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    found = [device for device in devices if torch.cuda.get_device_capability(device) == divmod(arch, 10)]
    if not found:
        pytest.fail(f"no card is an sm_{arch}; add it to --arch, or to CARDS in the Makefile")
    return found
