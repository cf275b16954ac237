"""The benchmark of axial attention and hidden patches, at toy sizes."""

import json
import sys

import linear_in_channels
import pytest
import torch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it measures a CPU")


def test_its_targets_follow_from_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(sys, "argv", ["linear_in_channels.py", "--toy", "--rounds", "1", "--out", str(tmp_path)])
    linear_in_channels.main()
    saved = json.loads((tmp_path / "linear_in_channels.json").read_text())
    seconds = {(row["case"], row["attention"]): row["CPU s"] for row in saved["rows"] if "CPU s" in row}
    *hidden, memory, step = (target["measured"] for target in saved["targets"])
    assert hidden == [
        seconds["encoder, 75% hidden", kind] / seconds["encoder, all patches", kind] for kind in ("full", "axial")
    ]
    assert step == seconds["training step", "full"] / seconds["training step", "axial"]
    peak = {row["channels"]: row["peak MB"] for row in saved["rows"] if "peak MB" in row}
    assert memory == pytest.approx((peak[40] - peak[20]) / 20 / ((peak[10] - peak[5]) / 5))
