"""The losses of the detectors with denoising queries, whose `loss_dict` holds weighted terms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlkernels.interop.replace_loss.base import (
    DetectorLoss,
    LossResult,
    build_loss_dict,
    check_model_options,
    prepare_targets,
    split_layers,
)
from mlkernels.losses.box_distribution import compute_distribution_losses
from mlkernels.losses.box_targets import PaddedTargets, Targets
from mlkernels.losses.set_loss import merge_matches
from mlkernels.ops import match_queries, set_loss
from mlkernels.utils.distributed import should_communicate


class _Predictions(NamedTuple):
    """Decoder outputs [L, B, Q, ...]. D-FINE has `corners` and `references`, for its own L."""

    logits: Tensor
    boxes: Tensor
    corners: Tensor | None = None
    references: Tensor | None = None

    def split_queries(self, count: int) -> tuple["_Predictions", "_Predictions"]:
        """Return the first `count` queries, and the others."""
        parts = [t.split([count, t.shape[2] - count], 2) for t in self if t is not None]
        first, second = zip(*parts, strict=True)
        return _Predictions(*first), _Predictions(*second)


class _Assignment(NamedTuple):
    """The matching arguments of `set_loss`, and an upper bound on the pairs in one image."""

    match: Tensor
    box_match: Tensor | None
    groups: int | None
    max_pair_count: int


class RtDetrLoss(DetectorLoss):
    """RT-DETR and RT-DETRv2: the varifocal loss of decoder, encoder and denoising outputs."""

    class_key = "loss_vfl"
    has_distributions = False

    def get_class_options(self, config: Any) -> dict[str, Any]:
        """Return the arguments of `set_loss` that describe the classification term."""
        return {
            "classification": "varifocal",
            "class_weight": config.weight_loss_vfl,
            "alpha": config.focal_loss_alpha,
        }

    def uses_match_union(self, config: Any) -> bool:
        """Whether the box terms use the union of all layers' matches."""
        return False

    def separates_denoising_queries(self, config: Any) -> bool:
        """Whether denoising queries are excluded from the matching."""
        return True

    def forward(
        self,
        logits: Tensor,
        labels: Targets,
        device: torch.device,
        pred_boxes: Tensor,
        config: Any,
        outputs_class: Tensor,
        outputs_coord: Tensor,
        enc_topk_logits: Tensor,
        enc_topk_bboxes: Tensor,
        denoising_meta_values: Mapping[str, Any] | None = None,
        predicted_corners: Tensor | None = None,
        initial_reference_points: Tensor | None = None,
        **model_options: Any,
    ) -> LossResult:
        """Compute the loss from transformers' arguments; stacked outputs are [B, L, Q, ...]."""
        check_model_options(model_options)
        has_auxiliary, metadata = config.auxiliary_loss, denoising_meta_values
        stacks = [outputs_class, outputs_coord, predicted_corners, initial_reference_points]
        stacks = [t.transpose(0, 1) if has_auxiliary and t is not None else None for t in stacks]
        logits, boxes = self.join_layers(stacks[0], logits), self.join_layers(stacks[1], pred_boxes)
        decoder = _Predictions(logits, boxes)
        if self.has_distributions:
            decoder = _Predictions(logits, boxes.clamp(0, 1), *stacks[2:])
            enc_topk_bboxes = enc_topk_bboxes.clamp(0, 1)

        # A rank without boxes has no denoising queries, but must join the others' collectives.
        denoising = None
        is_distributed = self.across_ranks and should_communicate(self.training)
        if (metadata or is_distributed) and self.separates_denoising_queries(config):
            denoising, decoder = decoder.split_queries(
                metadata["dn_num_split"][0] if metadata else 0
            )

        targets = prepare_targets(labels, logits.device)
        encoder = _Predictions(enc_topk_logits[None], enc_topk_bboxes[None])
        loss, loss_dict, auxiliary_outputs = self._compute_matched_loss(
            decoder, encoder if has_auxiliary else None, targets, config
        )
        if denoising is not None and has_auxiliary:
            group_count = metadata["dn_num_group"] if metadata else 1
            dn_loss, dn_dict = self._compute_denoising_loss(denoising, group_count, targets, config)
            if metadata:
                loss, loss_dict = loss + dn_loss, loss_dict | dn_dict
        return loss, loss_dict, auxiliary_outputs

    def _compute_matched_loss(
        self,
        decoder: _Predictions,
        encoder: _Predictions | None,
        targets: PaddedTargets,
        config: Any,
    ) -> LossResult:
        """Score the auxiliary layers, the final layer and the encoder's proposals together."""
        logits, boxes, corners, references = decoder
        suffixes, auxiliary_outputs = [""], None
        if encoder is not None:
            # D-FINE has one more layer of logits than of corners; transformers skips a layer.
            count = len(logits if corners is None else corners) - 1
            auxiliary_outputs = split_layers(count, logits=logits, pred_boxes=boxes)
            if corners is not None and references is not None:
                teacher = {"teacher_corners": corners[-1], "teacher_logits": logits[-1]}
                layers = split_layers(count, pred_corners=corners, ref_points=references)
                for output, layer in zip(auxiliary_outputs, layers, strict=True):
                    output |= layer | teacher
            auxiliary_outputs += split_layers(1, logits=encoder.logits, pred_boxes=encoder.boxes)
            logits = torch.cat([*_select_layers(logits, count), encoder.logits])
            boxes = torch.cat([*_select_layers(boxes, count), encoder.boxes])
            suffixes = [*(f"_aux_{index}" for index in range(count)), "", f"_aux_{count}"]

        match = match_queries(
            logits,
            boxes,
            targets,
            use_softmax=not config.use_focal_loss,
            class_cost=config.matcher_class_cost,
            l1_cost=config.matcher_bbox_cost,
            giou_cost=config.matcher_giou_cost,
            alpha=config.matcher_alpha,
            gamma=config.matcher_gamma,
        )
        slot_count = targets.labels.shape[1]
        assignment = _Assignment(match, None, 1, slot_count)
        if self.uses_match_union(config):
            assignment = _Assignment(match, merge_matches(match), 1, slot_count * len(match))
        loss, terms = self._compute_set_terms(logits, boxes, targets, assignment, config)
        if corners is not None and len(corners) > 1:
            local = self._compute_local_terms(
                decoder, len(corners) - 1, targets, assignment, config
            )
            loss, terms = loss + torch.cat([*local.values()]).sum(), terms | local
        return loss, build_loss_dict(terms, suffixes), auxiliary_outputs

    def _compute_denoising_loss(
        self, denoising: _Predictions, group_count: int, targets: PaddedTargets, config: Any
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Each group has a positive query for every target slot, then as many negative ones."""
        logits, boxes, corners, _ = denoising
        query_count = logits.shape[2]
        slots = torch.arange(query_count // group_count, device=logits.device)
        match = torch.where(slots < targets.counts[:, None], slots, -1).repeat(1, group_count)
        assignment = _Assignment(match, None, None, query_count // 2)
        if corners is not None:
            logits, boxes = logits[: len(corners)], boxes[: len(corners)]
        loss, terms = self._compute_set_terms(logits, boxes, targets, assignment, config)
        if corners is not None:
            local = self._compute_local_terms(denoising, len(corners), targets, assignment, config)
            loss, terms = loss + torch.cat([*local.values()]).sum(), terms | local
        return loss, build_loss_dict(terms, [f"_dn_{index}" for index in range(len(logits))])

    def _compute_set_terms(
        self,
        logits: Tensor,
        boxes: Tensor,
        targets: PaddedTargets,
        assignment: _Assignment,
        config: Any,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the total, and the weighted classification, L1 and GIoU terms [L]."""
        options = self.get_class_options(config)
        l1_weight, giou_weight = config.weight_loss_bbox, config.weight_loss_giou
        terms = set_loss(
            logits,
            boxes,
            targets,
            assignment.match,
            assignment.box_match,
            groups=assignment.groups,
            l1_weight=l1_weight,
            giou_weight=giou_weight,
            gamma=config.focal_loss_gamma,
            across_ranks=self.across_ranks and should_communicate(self.training),
            **options,
        )
        _, class_loss, l1_loss, giou_loss = terms.unbind(1)
        return terms.select(1, 0).sum(), {
            self.class_key: options["class_weight"] * class_loss,
            "loss_bbox": l1_weight * l1_loss,
            "loss_giou": giou_weight * giou_loss,
        }

    def _compute_local_terms(
        self,
        predictions: _Predictions,
        layer_count: int,
        targets: PaddedTargets,
        assignment: _Assignment,
        config: Any,
    ) -> dict[str, Tensor]:
        """Return D-FINE's weighted distribution terms of the first `layer_count` layers."""
        logits, boxes, corners, references = predictions
        assert corners is not None
        assert references is not None
        match, box_match, groups, max_pair_count = assignment
        match = match if box_match is None else box_match
        localization, distillation = compute_distribution_losses(
            corners[:layer_count],
            references[:layer_count],
            boxes[:layer_count],
            corners[-1],
            logits[-1],
            targets,
            match[:layer_count] if match.ndim == 3 else match.expand(layer_count, -1, -1),
            max_pair_count=max_pair_count,
            normalize_by_pairs=groups is None or box_match is not None,
            offset_bound=config.up,
            offset_scale=config.reg_scale,
            across_ranks=self.across_ranks and should_communicate(self.training),
        )
        return {
            "loss_fgl": config.weight_loss_fgl * localization,
            "loss_ddf": config.weight_loss_ddf * distillation,
        }


class DFineLoss(RtDetrLoss):
    """D-FINE: RT-DETR's loss on clamped boxes, and two terms on the edges' distributions."""

    has_distributions = True


class DeimLoss(DFineLoss):
    """DEIMv2: D-FINE's loss with matchability-aware classification."""

    class_key = "loss_mal"

    def get_class_options(self, config: Any) -> dict[str, Any]:
        """Return the arguments of `set_loss` that describe the classification term."""
        return {
            "classification": "matchability",
            "class_weight": config.weight_loss_mal,
            "alpha": config.mal_alpha,
        }

    def uses_match_union(self, config: Any) -> bool:
        """Whether the box terms use the union of all layers' matches."""
        return bool(config.use_dense_one_to_one)

    def separates_denoising_queries(self, config: Any) -> bool:
        """Without auxiliary losses, transformers matches the denoising queries too."""
        return bool(config.auxiliary_loss)


def _select_layers(stack: Tensor, count: int) -> tuple[Tensor, ...]:
    """Return views that cover the first `count` layers and the last one."""
    if len(stack) == count + 1:
        return (stack,)
    first, _, last = stack.split([count, len(stack) - count - 1, 1])
    return first, last
