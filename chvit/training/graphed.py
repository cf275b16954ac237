"""The step of `chvit train`, for a ChannelViT and a loss in a loop of your own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.channelvit.model import ChannelVisionTransformer
from chvit.models.layers.block import draw_drop_path
from chvit.training.step import Outputs, Part, Step


class _ModelAndLoss(nn.Module):
    def __init__(self, model: nn.Module, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, inputs: tuple[Tensor, dict[str, Any], list[Tensor]]) -> Outputs:
        x, keywords, targets = inputs
        try:
            features = self.model(x, **keywords)
        except TypeError as error:
            if "unexpected keyword argument 'plan'" not in str(error):
                raise
            raise InputError(
                "the step calls model(x, plan=...); let your forward or prepare_tokens pass on its **keywords"
            ) from error
        return {"loss": self.loss(features, *targets)}


class ModelStep(Step):
    """`GraphedStep`, for any mode of sampling. Where that changes the shapes, the step is compiled but not captured."""

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Tensor],
        optimizer: torch.optim.AdamW,
        *,
        autocast: torch.dtype | None = torch.bfloat16,
        max_grad_norm: float | None = None,
        compile: bool | None = None,
    ) -> None:
        backbone = next((m for m in model.modules() if isinstance(m, ChannelVisionTransformer)), None)
        if backbone is None:
            raise InputError(f"model is a {type(model).__name__}; GraphedStep needs a ChannelVisionTransformer")
        if not isinstance(optimizer, torch.optim.AdamW) or not all(group["fused"] for group in optimizer.param_groups):
            raise InputError(f"optimizer is not a fused AdamW but {type(optimizer).__name__}; use chvit.adamw(model)")
        if autocast == torch.float16:
            raise InputError("autocast is float16, which needs loss scaling; GraphedStep needs bfloat16 or None")
        super().__init__(
            _ModelAndLoss(model, loss),
            optimizer,
            autocast=autocast,
            max_grad_norm=max_grad_norm,
            compile=backbone.weight_device.type == "cuda" if compile is None else compile,
            cuda_graph=True,
            varying=backbone.hcs not in ("balanced", None),
        )
        # A user's wrapper need not know the keyword `drop_path`; the model inside it then draws the factors itself.
        self._backbone, self._takes_factors = backbone, type(model).forward is ChannelVisionTransformer.forward

    def __call__(
        self, x: Tensor, *targets: Tensor, channels: Any = None, mask: Any = None, patches: Tensor | None = None
    ) -> Tensor:
        if not all(isinstance(target, Tensor) for target in targets):
            raise InputError("targets need to be tensors; give channel ids as step(x, labels, channels=ids)")
        static = self._recorder is not None and self._backbone.sampling is None
        plan = self._backbone.plan(x, channels=channels, mask=mask, static=static, patches=patches)
        keywords: dict[str, Any] = {"plan": plan}
        if self._takes_factors and (rates := self._backbone.drop_path_rates()):
            keywords["drop_path"] = draw_drop_path(rates, len(x), self._device)[plan.sequence_of]
        x, *moved = (tensor.to(self._device, non_blocking=True) for tensor in (x, *targets))
        return self.run([Part(1.0, (x, keywords, moved))])["loss"]


class GraphedStep(ModelStep):
    """Forward, loss, backward and AdamW, replayed as one CUDA graph with a new channel draw each time.

    `model` is a ChannelViT with `hcs="balanced"` or None; `loss(features, *targets)` gives a scalar. Both are compiled,
    by default on a GPU only. `step(x, *targets, channels=None, mask=None, patches=None)` trains on one batch and
    returns its loss, without waiting for it. `compiled` and `captured` say how the last step ran.

    The first steps run uncaptured, to choose backends and compile. So does a batch of another shape, and every step
    on a CPU. Changes to a group's `lr` and `weight_decay` take effect at once; the optimizer's other settings, moved
    weights and a change of mode or dropout cause a new capture.
    """

    def __init__(
        self, model: nn.Module, loss: Callable[..., Tensor], optimizer: torch.optim.AdamW, **settings: Any
    ) -> None:
        super().__init__(model, loss, optimizer, **settings)
        if (mode := self._backbone.hcs) not in ("balanced", None):
            raise InputError(f"the model has hcs={mode!r}, whose shapes vary; a graph needs 'balanced' or None")
