import json
import sys

import dino_probe

from chvit.runs import report


def test_the_benchmark_probes_both_sets_of_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "plot_curves", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["dino_probe.py", "--toy", "--out", str(tmp_path)])
    dino_probe.main()
    saved = json.loads((tmp_path / "dino_probe.json").read_text())
    random, dino = saved["rows"]
    assert (random["weights"], dino["weights"]) == ("random", "DINO") and random["images"] == dino["images"] > 0
    assert [target["measured"] for target in saved["targets"]] == [dino[s] - random[s] for s in ("linear", "knn")]
