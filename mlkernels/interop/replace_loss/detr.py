"""The losses of the detectors whose `loss_dict` holds unweighted terms and a cardinality error."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlkernels.interop.replace_loss.base import (
    DetectorLoss,
    LossResult,
    build_loss_dict,
    check_model_options,
    prepare_targets,
    split_layers,
)
from mlkernels.losses.box_targets import PaddedTargets, Targets
from mlkernels.ops import match_queries, set_loss
from mlkernels.utils.distributed import should_communicate


class DetrLoss(DetectorLoss):
    """DETR and Table Transformer: softmax cross-entropy."""

    classification = "softmax"
    stack_includes_final = False  # With auxiliary losses, the final layer is normalized twice.

    def get_class_options(self, config: Any) -> dict[str, Any]:
        """Return the arguments of `set_loss` that describe the classification term."""
        return {"no_object_weight": config.eos_coefficient}

    def get_group_count(self, config: Any) -> int:
        """Return the number of query groups."""
        return 1

    def forward(
        self,
        logits: Tensor,
        labels: Targets,
        device: torch.device,
        pred_boxes: Tensor,
        config: Any,
        outputs_class: Tensor | None = None,
        outputs_coord: Tensor | None = None,
        enc_outputs_class: Tensor | None = None,
        enc_outputs_coord: Tensor | None = None,
        **model_options: Any,
    ) -> LossResult:
        """Compute the loss from transformers' arguments; stacked outputs are [L, B, Q, ...]."""
        check_model_options(model_options)
        has_auxiliary = config.auxiliary_loss
        logits = self.join_layers(outputs_class if has_auxiliary else None, logits)
        boxes = self.join_layers(outputs_coord if has_auxiliary else None, pred_boxes)
        auxiliary_count = len(logits) - 1
        auxiliary_outputs = split_layers(auxiliary_count, logits=logits, pred_boxes=boxes)
        suffixes = [*(f"_{index}" for index in range(auxiliary_count)), ""]
        if enc_outputs_class is not None and enc_outputs_coord is not None:
            logits = torch.cat([logits, enc_outputs_class[None]])
            boxes = torch.cat([boxes, enc_outputs_coord[None]])
            suffixes.append("_enc")

        targets = prepare_targets(labels, logits.device)
        terms = set_loss(
            logits,
            boxes,
            targets,
            self._compute_match(logits, boxes, targets, config),
            groups=self.get_group_count(config),
            classification=self.classification,
            l1_weight=config.bbox_loss_coefficient,
            giou_weight=config.giou_loss_coefficient,
            across_ranks=self.across_ranks and should_communicate(self.training),
            **self.get_class_options(config),
        )
        _, class_loss, l1_loss, giou_loss = terms.unbind(1)
        named_terms = {
            "loss_ce": class_loss,
            "loss_bbox": l1_loss,
            "loss_giou": giou_loss,
            "cardinality_error": self._compute_cardinality_error(logits.detach(), targets.counts),
        }
        loss_dict = build_loss_dict(named_terms, suffixes)
        return terms.select(1, 0).sum(), loss_dict, auxiliary_outputs if has_auxiliary else None

    def _compute_match(
        self, logits: Tensor, boxes: Tensor, targets: PaddedTargets, config: Any
    ) -> Tensor:
        # transformers splits the queries into groups in evaluation too, where the model has only
        # one group, and leaves the remainder unmatched.
        groups = self.get_group_count(config)
        remainder = logits.shape[2] % groups
        if remainder:
            logits, boxes = logits[:, :, :-remainder], boxes[:, :, :-remainder]
        match = match_queries(
            logits,
            boxes,
            targets,
            groups=groups,
            use_softmax=self.classification == "softmax",
            class_cost=config.class_cost,
            l1_cost=config.bbox_cost,
            giou_cost=config.giou_cost,
        )
        return F.pad(match, (0, remainder), value=-1) if remainder else match

    def _compute_cardinality_error(self, logits: Tensor, counts: Tensor) -> Tensor:
        """Return each layer's mean absolute error [L] in the number of detected objects."""
        if self.classification == "softmax":
            is_object = logits[..., :-1].amax(3) >= logits[..., -1]
        else:
            is_object = logits.amax(3).sigmoid() > 0.5
        return (is_object.sum(2, dtype=torch.float32) - counts).abs().mean(1)


class YolosLoss(DetrLoss):
    """YOLOS: DETR's loss of the last layer."""

    def check_config(self, config: Any) -> None:
        """Reject `auxiliary_loss`, with which transformers' YOLOS fails before its loss."""
        if config.auxiliary_loss:
            raise ValueError("replace_loss does not support YOLOS with config.auxiliary_loss=True")


class ConditionalDetrLoss(DetrLoss):
    """Conditional DETR: the sigmoid focal loss."""

    classification = "focal"

    def check_config(self, config: Any) -> None:
        """Reject a `focal_alpha` that is not a weight."""
        if not 0 <= config.focal_alpha <= 1:
            raise ValueError(
                f"replace_loss requires config.focal_alpha from 0 to 1, got {config.focal_alpha}"
            )

    def get_class_options(self, config: Any) -> dict[str, Any]:
        """Return the arguments of `set_loss` that describe the classification term."""
        return {"alpha": config.focal_alpha}


class DeformableDetrLoss(ConditionalDetrLoss):
    """Deformable DETR and DAB-DETR: the sigmoid focal loss."""

    stack_includes_final = True


class LwDetrLoss(DeformableDetrLoss):
    """LW-DETR and RF-DETR: IoU-aware BCE over query groups, with the encoder's proposals."""

    classification = "iou_aware"

    def get_class_options(self, config: Any) -> dict[str, Any]:
        """Return the arguments of `set_loss` that describe the classification term."""
        return {"alpha": config.focal_alpha, "class_weight": config.class_loss_coefficient}

    def get_group_count(self, config: Any) -> int:
        """Return the number of query groups."""
        return int(config.group_detr)
