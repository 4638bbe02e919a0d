"""One call of each kind of loss."""

import torch
import torch.nn.functional as F

from liger_models import functional as ops


def all_losses(x, w, y):
    logits = F.linear(x, w)
    options = dict(label_smoothing=0.1, lse_square_scale=0.01, return_z_loss=True, return_token_accuracy=True)
    return torch.stack(
        [
            ops.linear_dpo_loss(x, w, y, ref_hidden=-x, ref_weight=w, skip_ignored=False),
            ops.linear_orpo_loss(x, w.detach(), y, skip_ignored=False),
            ops.linear_jsd_loss(x, w, -x, w, y, skip_ignored=False),
            ops.linear_cross_entropy(x, w, y, ce_weight=w.detach()[:, 0].abs(), skip_ignored=False, **options).loss,
            ops.jsd(logits.log_softmax(-1), (-logits).log_softmax(-1), y),
            ops.cross_entropy(2 * logits, y, in_place=True, **options).loss,
            ops.grpo_loss(3 * logits, y, x.detach()[:, 0, 0], in_place=True),
        ]
    )
