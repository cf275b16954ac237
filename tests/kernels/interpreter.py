"""Two changes to Triton's interpreter, for tests: it computes bfloat16 as a GPU does, and it runs faster.

The interpreter keeps bfloat16 as uint16. It adds and multiplies those integers, and truncates when it converts.
"""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle


def _is_bfloat16(value):
    return isinstance(value, TensorHandle) and value.dtype.scalar == tl.bfloat16


def _as_float32(value):
    if not _is_bfloat16(value):
        return value
    return TensorHandle(np.left_shift(value.data, 16, dtype=np.uint32).view(np.float32), tl.float32)


def _as_bfloat16(numbers):
    """The upper half of each float32, rounded to the nearest, and to the even one at a tie."""
    numbers = np.asarray(numbers, np.float32)
    bits = numbers.view(np.uint32).astype(np.uint64)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(numbers), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _converting(original):
    def convert(builder, source, target, *rounding):
        if target.scalar == tl.bfloat16:
            return _as_bfloat16(_as_float32(source).data)
        if _is_bfloat16(source):
            return InterpreterBuilder.cast_impl(builder, _as_float32(source), target)
        return original(builder, source, target, *rounding)

    return convert


def _in_float32(original, rounds):
    def compute(builder, *operands):
        result = original(builder, *map(_as_float32, operands))
        narrow = rounds and _is_bfloat16(operands[0]) and result.data.dtype == np.float32
        return _as_bfloat16(result.data) if narrow else result

    return compute


def _patching_once(launch):
    """The interpreter patches all of `triton.language` again at each call of a device function, which takes most of
    its time. The patches stay in place during a launch, so once for each module is enough."""
    patch_language = interpreter._patch_lang

    def run(executor, *args, **keywords):
        seen = set()

        def once(function):
            if function.__module__ not in seen:
                seen.add(function.__module__)
                return patch_language(function)

        with mock.patch.object(interpreter, "_patch_lang", once):
            return launch(executor, *args, **keywords)

    return run


@contextlib.contextmanager
def mended():
    builder = interpreter.interpreter_builder
    changes = {name: _converting(getattr(InterpreterBuilder, name)) for name in ("cast_impl", "create_fp_to_fp")}
    for name in "binary_op", "unary_op", "create_fma", "create_dot":
        changes[name] = _in_float32(getattr(InterpreterBuilder, name), rounds=name != "create_dot")
    changes["get_bf16"] = lambda _, value: _as_bfloat16([value])
    # It computes every integer sum again in 64 bits, for an assertion that only its debug mode makes.
    options = dataclasses.replace(builder.options, sanitize_overflow=bool(builder.options.debug))
    with (
        mock.patch.multiple(InterpreterBuilder, create=True, **changes),
        mock.patch.object(builder, "options", options),
        mock.patch.object(GridExecutor, "__call__", _patching_once(GridExecutor.__call__)),
    ):
        yield


def exact_products_in_order():
    """Float32 products as a GPU computes them: one chain of FMAs for each result.

    NumPy's BLAS rounds a result by its row in the tile. That matters to kernels which count on the same score twice,
    from tiles that start at different rows. It is slow, so only their tests ask for it.
    """
    usual = InterpreterBuilder.create_dot

    def dot(builder, a, b, total, *settings):
        if a.dtype.scalar != tl.float32:
            return usual(builder, a, b, total, *settings)
        result = total.data
        for column, row in zip(a.data.T.astype(np.float64), b.data, strict=True):
            result = (np.outer(column, row) + result).astype(np.float32)
        return TensorHandle(result, tl.float32)

    return mock.patch.object(InterpreterBuilder, "create_dot", dot)
