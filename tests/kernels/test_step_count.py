"""The count of a training step, which holds the blocks to their passes over the tokens."""

from dataclasses import replace

from lib.workloads import WORKLOADS
from step_count import count

TWO_BLOCKS_AND_THE_LAST = replace(WORKLOADS["jump16"], depth=3)


def test_no_gelu_and_no_bias_gradient_makes_a_pass_of_its_own():
    (fused, kept), (unfused, kept_unfused) = (count(TWO_BLOCKS_AND_THE_LAST, each) for each in ("fused", "unfused"))
    one_pass = 56_512 * 384 * 2
    assert all(unfused.moved[op] > one_pass > fused.moved[op] for op in ("gelu", "gelu_backward", "sum"))
    assert fused.launches["mlp_hidden"] == fused.launches["mlp_hidden_backward"] == 3
    assert fused.launches["linear_add_layer_norm"] == 5
    assert kept < 0.8 * kept_unfused


def test_a_bfloat16_stream_moves_and_keeps_less():
    (wide, kept_wide), (narrow, kept) = (count(TWO_BLOCKS_AND_THE_LAST, v) for v in ("fused", "fused, bfloat16 stream"))
    assert narrow.moved.total() < wide.moved.total() and kept < kept_wide
