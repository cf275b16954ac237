"""The error rule and the NaN moat that every kernel's tests use."""

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
FLOOR_ULP = 4


def in_nan(x, offset=16):
    """A copy of `x` on the test device, with NaN before and after it. An odd offset makes it unaligned."""
    fill = torch.nan if x.is_floating_point() else torch.iinfo(x.dtype).max
    buffer = torch.full((x.numel() + offset + 4096,), fill, dtype=x.dtype).to(DEVICE)
    return buffer[offset : offset + x.numel()].view(x.shape).copy_(x)


def assert_error_rule(got, plain, oracle, name="result", arithmetic=None):
    """Against float64, `got` errs at most twice as much as `plain` does, plus a few ulp: in the maximum and in RMS.

    The ulp are those of the dtype of the `arithmetic`. Name it where that is narrower than the result's.
    """
    assert got.shape == oracle.shape, f"{name}: shape {got.shape}, expected {oracle.shape}"
    assert got.isfinite().all(), f"{name} is not finite"
    if got.numel() == 0:
        return
    assert plain.isfinite().all(), f"{name}: PyTorch's own result is not finite, so it bounds nothing"
    ulp = torch.finfo(arithmetic or got.dtype).eps
    got, plain, oracle = (t.detach().double().cpu() for t in (got, plain, oracle))
    for kind, size in ("max", lambda t: t.abs().max()), ("RMS", lambda t: t.square().mean().sqrt()):
        error, allowed = size(got - oracle), 2 * size(plain - oracle) + FLOOR_ULP * ulp * size(oracle)
        assert error <= allowed, f"{name}: {kind} error {error:.3g}, allowed {allowed:.3g}"


def passes(function, inputs, cotangents):
    """The outputs of `function(*inputs)`, then the gradient of each input."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    cotangents = [c.to(o.dtype) for c, o in zip(cotangents, outputs, strict=True)]
    return [*(o.detach() for o in outputs), *torch.autograd.grad(outputs, leaves, cotangents)]


def assert_matches(op, formula, inputs, cotangents, arithmetic=None):
    """Hold `op` to the error rule against `formula`, for the outputs and for every gradient."""
    got = passes(op, inputs, cotangents)
    plain = passes(formula, inputs, cotangents)
    oracle = passes(formula, [x.double() for x in inputs], cotangents)
    for index, results in enumerate(zip(got, plain, oracle, strict=True)):
        name = f"output {index}" if index < len(cotangents) else f"gradient {index - len(cotangents)}"
        assert results[0].dtype == results[1].dtype, name
        assert_error_rule(*results, name, arithmetic)
    return got
