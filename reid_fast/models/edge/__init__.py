"""The onboard network, which docs/edge.md describes. It is trained with HFF's objective, applied to each stripe."""

from reid_fast.models.edge.folded import fold_edge
from reid_fast.models.edge.network import Edge

__all__ = ["Edge", "fold_edge"]
