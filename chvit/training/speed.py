"""How a run takes its steps: what is compiled and captured, and what it tells the user about that."""

import logging
from typing import Any, NamedTuple

from chvit.devices import device_type
from chvit.training.config import RunConfig
from chvit.training.step import Step

log = logging.getLogger("chvit")


class Speed(NamedTuple):
    """`static` says that batches are padded to one shape."""

    compile: bool
    cuda_graph: bool
    static: bool

    @classmethod
    def choose(cls, config: RunConfig, untraceable: str | None) -> "Speed":
        on_gpu, steady = device_type(config.accelerator) == "cuda", config.hcs in ("balanced", "none")
        compile = on_gpu if config.compile is None else config.compile
        cuda_graph = on_gpu and steady if config.cuda_graph is None else config.cuda_graph
        if untraceable and (compile or cuda_graph):
            log.warning(f"The step cannot be compiled or captured, and runs without: {untraceable}.")
            compile = cuda_graph = False
        elif cuda_graph and not (on_gpu and steady):
            reason = f"its shapes vary with --hcs {config.hcs}; use --hcs balanced" if on_gpu else "there is no GPU"
            log.warning(f"The step cannot be captured as a CUDA graph, and runs without: {reason}.")
            cuda_graph = False
        return cls(compile, cuda_graph, steady and (compile or cuda_graph))


def describe(step: Step, route: str, tokens: int) -> dict[str, Any]:
    """Log what the step uses, and return it for the run's record."""
    backends = {op: sorted(names) for op, names in sorted(step.backends.items())}
    facts = [f"{'' if on else 'not '}{what}" for what, on in (("compiled", step.compiled), ("captured", step.captured))]
    facts += [f"{tokens:,} tokens"] * bool(tokens) + ["raw pixels to the patch embedding"] * (route == "raw")
    listed = "; ".join(f"{op} {' and '.join(names)}" for op, names in backends.items())
    log.info(f"Each step: {', '.join(facts)}. Backends: {listed or 'those of PyTorch'}.")
    return {
        "compiled": step.compiled,
        "captured": step.captured,
        "backends": backends,
        "tokens": tokens,
        "pixels": route,
    }
