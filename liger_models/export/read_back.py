"""Reads an export as a user would, and compares it with the trained weights and with their base."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from liger_models.export.pieces import Piece, map_pieces
from liger_models.loading import open_merged
from liger_models.weights.reading import Stored

LEAST_KEPT = 0.9


def compare(folder: Path, trained: Mapping[str, Stored], base: Mapping[str, Stored] | None) -> list[str]:
    """Sentences about the export in `folder`. Raises if it has lost over a tenth of the update.

    The kept fraction is the projection of (export - base) on (trained - base), over all weights. Rounding keeps that
    near 1 by design, so the rest of the error is reported beside it.
    """
    written = open_merged(folder).tensors
    trained = {name: tensor for name, tensor in trained.items() if tensor.shape}  # a clamp's bound may be infinite

    def sums(piece: Piece) -> Tensor:
        exact = piece.read(trained)
        error = piece.read(written).sub_(exact)
        update = piece.update(exact, base or {})
        pairs = (error, error), (exact, exact), (error, update), (update, update)
        totals = torch.stack([a.flatten().dot(b.flatten()) for a, b in pairs]).double()
        if not totals.isfinite().all():
            cause = "does not fit the export's dtype" if exact.isfinite().all() else "holds NaN or infinity"
            raise ValueError(f"{piece.name} {cause}, so nothing was exported.")
        return totals

    totals = sum((totals for _, totals in map_pieces(sums, trained, "Reading back")), torch.zeros(4).double())
    error, size, error_along_update, update = totals.tolist()
    facts = [f"Read back, its weights are within {(error / size) ** 0.5:.2%} of the trained ones (RMS)."]
    if not error:
        facts = ["Read back, its weights are exactly the trained ones."]
    if base is None:
        return facts
    if not update:
        return [*facts, "The trained weights equal the base's, so there is no update to keep."]
    if (kept := 1 + error_along_update / update) < LEAST_KEPT:
        raise ValueError(
            f"The export would keep only {kept:.1%} of the trained update, so nothing was written. "
            "Export with --format safetensors, with --dtype float32 if need be, or serve the adapter on its base."
        )
    noise = f", under rounding noise of {(error / update) ** 0.5:.3g} times its size" if error else ""
    return [*facts, f"The weights keep {kept:.1%} of the trained update{noise}."]
