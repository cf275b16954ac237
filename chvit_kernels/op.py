"""The one way to declare an op: what lies between its checks and its backends.

A `Step` is one pass over the data. Where PyTorch traces or watches the call, it is a `torch.library` op. Anywhere else
it is a plain function, which costs the host a fraction of that. An `Op` is a forward and a backward step with autograd.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from chvit_kernels import flops
from chvit_kernels.backends import Backend, BackendError, asked_for, record
from chvit_kernels.dispatch import Dispatcher
from chvit_kernels.runtime import run_while_tracing
from chvit_kernels.trial import Trial

Results = tuple[Tensor | None, ...]

_REMEDY = 'run the forward pass inside `with chvit_kernels.use_backend("reference"):`'
_ORDINARY = frozenset({Tensor, torch.nn.Parameter, type(None), int, float, bool, str, torch.dtype})


def request(ops: tuple[str, ...], backend: str, inputs: Sequence[Tensor | None]) -> tuple[str, ...]:
    """`backends.asked_for`. It raises if the call is made in a way that only "reference" supports."""
    names = asked_for(ops, backend)
    if names[0] == "reference":
        record(ops[0], "reference")
    elif use := needs_the_formula(inputs):
        raise BackendError(f"{ops[0]}: the fused op does not support {use}; {_REMEDY}")
    return names


def needs_the_formula(inputs: Sequence[Tensor | None]) -> str | None:
    """The use, if any, that only the standard operators of "reference" support."""
    if torch._C._are_functorch_transforms_active():
        return "torch.func"
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return "export to ONNX" if _exporting_to_onnx() else None
    # A kernel would drop the tangent without a word.
    if forward_ad._current_level >= 0 and any(
        x is not None and forward_ad.unpack_dual(x)[1] is not None for x in inputs
    ):
        return "forward-mode differentiation"
    return None


@run_while_tracing
def _exporting_to_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()


def needs_gradient(inputs: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in inputs])


def is_watched(inputs: Sequence[Any]) -> bool:
    """Whether a compiler, a tracer, a mode or a tensor subclass has to see this call as an op."""
    return (
        torch.compiler.is_compiling()
        or not _ORDINARY.issuperset(map(type, inputs))
        or inputs[0].is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch.overrides.has_torch_function_unary(inputs[0])
        or torch.jit.is_tracing()
    )


class Step:
    """`run(*inputs, backend)`, also declared as `torch.ops.chvit.<name>`. The first input is a tensor.

    `inputs` is their schema, and `empty(*inputs)` gives the `results` without values. Several results come as a tuple.
    One that is not needed may be None, which the declared op gives as an empty tensor.
    """

    def __init__(
        self, name: str, inputs: str, results: int, run: Callable[..., Any], empty: Callable[..., Any]
    ) -> None:
        def tensors(found: Any, lead: Tensor) -> Any:
            return found if results == 1 else tuple(lead.new_empty(0) if x is None else x for x in found)

        def fake(*flat: Any) -> Any:
            _introduce_to_inductor()
            return tensors(empty(*flat[:-1]), flat[0])

        returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
        self.name, self.run = name, run
        self.declared = torch.library.custom_op(
            f"chvit::{name}",
            lambda *flat: tensors(run(*flat), flat[0]),
            mutates_args=(),
            schema=f"({inputs}, str backend) -> {returns}",
        )
        self.declared.register_fake(fake)

    def __call__(self, *flat: Any) -> Any:
        return self.as_op(*flat) if is_watched(flat) else self.run(*flat)

    def as_op(self, *flat: Any) -> Any:
        if not torch.compiler.is_compiling():
            flops.tell_counters(self.name)
        return self.declared(*flat)


@functools.cache
def _introduce_to_inductor() -> None:
    """Register with Inductor what it would register by itself, on meeting each of our ops.

    Before torch 2.14 it then spells out the op's inputs for a line of its log, and their inputs in turn. Behind a chain
    of ops that share inputs, that takes several times as long with each block.
    """
    if torch.__version__ >= "2.14":
        return
    with torch._subclasses.fake_tensor.unset_fake_temporarily(), torch.utils._python_dispatch._disable_current_modes():
        from torch._inductor import lowering

    for name in list(torch.ops.chvit):
        op = getattr(torch.ops.chvit, name).default
        tag = torch._library.utils.get_layout_constraint_tag(op)
        lowering.make_fallback(op, layout_constraint=lowering.tag_to_layout_constraint(tag))


class Op(Dispatcher):
    """A differentiable op with one output. Call it as `op(*inputs, backend)`.

    - `inputs` is their schema. The first `gradients` of them are differentiable, and may be None.
    - `empty(*inputs)` gives the output without values. With `statistic`, it gives a pair: the output and a tensor that
      only the backward pass reads. Where it means nothing, the torch backend gives exactly 0.
    - `arguments(*inputs)` checks their values, and gives the `args` of `Dispatcher`.
    - A backend has `forward(*args)` and `backward(d_out, *args)`; with `statistic`, `backward(d_out, out, it, *args)`.
    - `sample(maker, *args)` gives `d_out`, then `args`.
    - `differentiated(*inputs)` gives the inputs that the backward pass has a gradient for, with None for the others.
    """

    def __init__(
        self,
        name: str,
        inputs: str,
        empty: Callable[..., Any],
        *,
        arguments: Callable[..., Sequence[Any]] = lambda *inputs: inputs,
        gradients: int = 1,
        differentiated: Callable[..., Results] = lambda *inputs: inputs,
        statistic: bool = False,
        **dispatch: Any,
    ) -> None:
        forward_pass = (lambda backend, d_out, *args: backend.forward(*args)) if statistic else None
        super().__init__(name, passes=self._passes, forward_pass=forward_pass, **dispatch)
        self._gradients, self._kept = gradients, 2 * statistic
        before = 1 + self._kept  # The backward step's inputs open with `d_out` and the kept results.

        def forward(*flat: Any) -> Any:
            args = arguments(*flat[:-1])
            return self.select(flat[-1], *args, direction="forward").forward(*args)

        def backward(*flat: Any) -> Any:
            # Every backend gives the same statistic, so this one need not be the one that ran the forward pass.
            args = arguments(*flat[before:-1])
            return self.select(flat[-1], *args, direction="backward").backward(*flat[:before], *args)

        def empty_gradients(*flat: Any) -> Any:
            found = [None if x is None else x.new_empty(x.shape) for x in differentiated(*flat[before:])[:gradients]]
            return found[0] if gradients == 1 else found

        kept = "Tensor out, Tensor statistic, " * statistic
        self._forward = Step(name, inputs, 1 + statistic, forward, empty)
        self._backward = Step(f"{name}_backward", f"Tensor d_out, {kept}{inputs}", gradients, backward, empty_gradients)
        self._forward.declared.register_autograd(self._differentiate, setup_context=self._save_declared)
        passes = {"forward": staticmethod(self._run_and_save), "backward": staticmethod(self._differentiate)}
        self._function: Any = type(name, (torch.autograd.Function,), passes)

    def request(self, backend: str, *inputs: Tensor | None) -> str:
        return request((self.name,), backend, inputs)[0]

    def __call__(self, *flat: Any) -> Tensor:
        if is_watched(flat):
            results = self._forward.as_op(*flat)
        elif needs_gradient(flat[: self._gradients]):
            return self._function.apply(*flat)
        else:
            results = self._forward.run(*flat)
        return results[0] if self._kept else results

    def _run_and_save(self, ctx: Any, *flat: Any) -> Tensor:
        results = self._forward.run(*flat)
        self._save(ctx, flat, results)
        return results[0] if self._kept else results

    def _save_declared(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        self._save(ctx, inputs, output)
        if self._kept:
            ctx.mark_non_differentiable(output[1])

    def _save(self, ctx: Any, flat: tuple[Any, ...], results: Any) -> None:
        flat = (*results, *flat) if self._kept else flat
        ctx.constants = [None if isinstance(x, Tensor) else x for x in flat]
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in flat])

    def _differentiate(self, ctx: Any, d_out: Tensor, *_: Tensor) -> Results:
        saved = ctx.saved_tensors

        def gradients() -> Results:
            flat = [constant if x is None else x for x, constant in zip(saved, ctx.constants, strict=True)]
            found = self._backward(d_out, *flat)
            found = (found,) if self._gradients == 1 else found
            return tuple(found[at] if needed else None for at, needed in enumerate(ctx.needs_input_grad))

        return first_order(self.name, gradients, d_out, *saved)

    def trial(self, *args: Any, **size: Any) -> Trial:
        trial = super().trial(*args, **size)

        def pairs(backend: Backend) -> Iterator[tuple[Tensor, Tensor]]:
            for at, (got, expected) in enumerate(trial.pairs(backend)):
                yield got.where(expected != 0, 0) if 0 < at < self._kept else got, expected

        return trial._replace(pairs=pairs)

    def _passes(self, backend: Backend, d_out: Tensor, *args: Any) -> Results:
        results = backend.forward(*args)
        gradients = backend.backward(d_out, *(results if self._kept else ()), *args)
        return *(results if self._kept else [results]), *([gradients] if self._gradients == 1 else gradients)


def first_order(op: str, gradients: Callable[[], Results], *inputs: Tensor | None) -> Results:
    """`gradients()` of a backward pass. Under `create_graph`, a node that refuses to be differentiated ties them to the
    `inputs` that they depend on. `once_differentiable` would tie them to the output's gradient alone."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return gradients()
    with torch.no_grad():
        found = gradients()
    return tuple(None if each is None else _Refusal.apply(op, each, *inputs) for each in found)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: str, gradient: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.op = op
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise BackendError(f"{ctx.op}: the fused op has no second derivative; {_REMEDY}")
