"""Drop-in PyTorch vision heads on fused kernels."""

from typing import TYPE_CHECKING

from mlkernels.utils.lazy_imports import export_lazily, import_with

if TYPE_CHECKING:
    from mlkernels import ops, sharding
    from mlkernels.backends import explain, use_backend
    from mlkernels.heads.ace.head import ACEHead
    from mlkernels.heads.base import HeadOutput
    from mlkernels.heads.blend import BlendedHead
    from mlkernels.heads.ctran.head import CTranHead
    from mlkernels.heads.inference import for_inference
    from mlkernels.heads.linear import LinearHead
    from mlkernels.heads.ml_decoder.head import FusedMLDecoder
    from mlkernels.heads.ml_decoder.zero_shot import ZeroShotMLDecoder
    from mlkernels.heads.open_vocabulary.head import OpenVocabularyHead
    from mlkernels.heads.transfg.model import TransFG
    from mlkernels.heads.yolos.model import YOLOS
    from mlkernels.interop.add_classes import add_classes
    from mlkernels.interop.add_experts import add_experts
    from mlkernels.interop.from_class_names import from_class_names
    from mlkernels.interop.pretrained import from_pretrained, load_config, save_pretrained
    from mlkernels.interop.replace_head import replace_head
    from mlkernels.interop.replace_loss import replace_loss
    from mlkernels.losses.asymmetric import AsymmetricLoss
    from mlkernels.losses.box_targets import PaddedTargets, pad_targets
    from mlkernels.losses.contrastive import ContrastiveLoss
    from mlkernels.losses.set_loss import SetLoss
    from mlkernels.sharding import shard_classes

__all__ = [
    "YOLOS",
    "ACEHead",
    "AsymmetricLoss",
    "BlendedHead",
    "CTranHead",
    "ContrastiveLoss",
    "FusedMLDecoder",
    "HeadOutput",
    "LinearHead",
    "OpenVocabularyHead",
    "PaddedTargets",
    "SetLoss",
    "TransFG",
    "ZeroShotMLDecoder",
    "add_classes",
    "add_experts",
    "explain",
    "for_inference",
    "from_class_names",
    "from_pretrained",
    "load_config",
    "ops",
    "pad_targets",
    "replace_head",
    "replace_loss",
    "save_pretrained",
    "shard_classes",
    "sharding",
    "use_backend",
]

export_lazily(__name__, "mlkernels.ops")  # `explain` lists the ops that have registered.
# `torch.export.load` imports this package, and needs the named tuples that these modules register.
import_with(
    "torch.export.pt2_archive",
    "mlkernels.heads.base",
    "mlkernels.heads.yolos.outputs",
    "mlkernels.losses.set_loss",
)
