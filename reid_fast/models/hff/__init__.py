"""HFF (Fu and Lim, "Hierarchical Feature Fusion for Cross-Modality Person Re-identification").

docs/hff.md separates what the paper states from our reading.
"""

from reid_fast.models.hff.folded import fold_hff
from reid_fast.models.hff.network import HFF
from reid_fast.models.hff.objective import HFFObjective

__all__ = ["HFF", "HFFObjective", "fold_hff"]
