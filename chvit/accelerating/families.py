"""The pre-norm blocks that `accelerate` knows, and where each keeps its parts.

Classes are named by their package and their own name, so that neither timm nor transformers is imported here.
"""

from typing import NamedTuple

from torch import nn

from chvit.models.parts import find


class Family(NamedTuple):
    """Paths from a block to its parts. A part that the block lacks is passed over, and so is one that is None.

    Where a path has alternatives, the first that exists counts: transformers has moved some between its versions.
    """

    skipped: tuple[str, ...] = ()  # Holders of parts, which are never called. If one has a hook, nothing is fused.
    norm1: str = "norm1"
    attention: str = "attn"
    qkv: tuple[str, ...] = ("attn.qkv",)
    heads: str = "attn.num_heads"
    qk_norms: tuple[str, ...] = ()
    attention_dropout: str = "attn.attn_drop"  # a module or a rate
    proj: str = "attn.proj"
    within_attention: tuple[str, ...] = ()  # These have no fused form, so attention is fused only while they are idle.
    after_attention: tuple[str, ...] = ()
    scale1: str = ""  # a LayerScale, or its parameter
    drop_path1: str = ""
    norm2: str = "norm2"
    mlp: tuple[str, ...] = ("mlp",)
    fc1: str = "mlp.fc1"
    activation: str = "mlp.act"
    fc2: str = "mlp.fc2"
    within_mlp: tuple[str, ...] = ()
    after_mlp: tuple[str, ...] = ()
    scale2: str = ""
    drop_path2: str = ""


_TIMM = Family(
    qk_norms=("attn.q_norm", "attn.k_norm"),
    within_attention=("attn.norm", "attn.gate", "attn.proj_drop", "attn.q_bias"),
    scale1="ls1",
    drop_path1="drop_path1",
    within_mlp=("mlp.drop1", "mlp.norm", "mlp.drop2"),
    scale2="ls2",
    drop_path2="drop_path2",
)
_HUGGING_FACE = Family(
    skipped=("attention.attention", "attention.output", "output"),
    attention="attention",
    qkv=tuple(f"attention.{part[0]}_proj|attention.attention.{part}" for part in ("query", "key", "value")),
    heads="attention.num_attention_heads|attention.attention.num_attention_heads",
    attention_dropout="attention.attention_dropout|attention.attention.dropout_prob|attention.attention.dropout",
    proj="attention.o_proj|attention.output.dense",
    within_attention=("attention.output.dropout",),
    activation="mlp.activation_fn|mlp.activation|intermediate.intermediate_act_fn",
)
_VIT = _HUGGING_FACE._replace(
    norm1="layernorm_before",
    after_attention=("dropout",),
    norm2="layernorm_after",
    mlp=("mlp|intermediate", "output.dense"),
    fc1="mlp.fc1|intermediate.dense",
    fc2="mlp.fc2|output.dense",
    after_mlp=("dropout|output.dropout",),
)
_DINOV2 = _HUGGING_FACE._replace(
    scale1="layer_scale1", drop_path1="drop_path", scale2="layer_scale2", drop_path2="drop_path"
)
FAMILIES = {
    "timm.Block": _TIMM,
    "timm.EvaBlock": _TIMM._replace(scale1="gamma_1", scale2="gamma_2"),  # timm's ViTs with RoPE
    "transformers.ViTLayer": _VIT,
    "transformers.ViTMAELayer": _VIT,
    "transformers.Dinov2Layer": _DINOV2,
    "transformers.Dinov2WithRegistersLayer": _DINOV2,
}
_TIMM_MODULES = "timm.models.vision_transformer", "timm.models.eva"  # Other models of timm have a `Block` too.
_PREFIXES = [name.removesuffix("Layer") for name in FAMILIES if name.startswith("transformers.")]


def _kinds(suffix: str, *others: str) -> frozenset[str]:
    return frozenset([*(prefix + suffix for prefix in _PREFIXES), *others])


# The parts whose arithmetic is known.
ATTENTIONS = _kinds("Attention", "timm.Attention", "timm.EvaAttention") | _kinds("SdpaAttention")
MLPS = _kinds("MLP", "timm.Mlp") | _kinds("Intermediate")
SCALES = _kinds("LayerScale", "timm.LayerScale")
DROP_PATHS = _kinds("DropPath", "timm.DropPath")
NORMS = frozenset({"torch.LayerNorm", "timm.LayerNorm"})
GELUS = frozenset({"torch.GELU", "timm.GELU", "transformers.GELUActivation"})
# The modules whose `forward` calls each of their blocks in turn, and does nothing between them.
STACKS = _kinds("Encoder", "torch.Sequential") | _kinds("Model")


def name_of(kind: type) -> str:
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def family_of(block: nn.Module) -> Family | None:
    """With the paths that this block has."""
    name = name_of(type(block))
    if name not in FAMILIES or (name.startswith("timm.") and type(block).__module__ not in _TIMM_MODULES):
        return None

    def existing(paths: str) -> str:
        return next((path for path in paths.split("|") if find(block, path) is not None), "")

    found = (
        existing(own) if isinstance(own, str) else tuple(filter(None, map(existing, own))) for own in FAMILIES[name]
    )
    return Family(*found)  # type: ignore[arg-type]
