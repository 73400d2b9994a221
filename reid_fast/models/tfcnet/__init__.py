"""TFCNet ("Transformer-Based Feature Compensation Network for Aerial Photography Person and Ground Object
Recognition").

docs/tfcnet.md separates what the paper states from our reading.
"""

from reid_fast.models.tfcnet.folded import fold_tfcnet
from reid_fast.models.tfcnet.network import TFCNet
from reid_fast.models.tfcnet.objective import TFCNetObjective

__all__ = ["TFCNet", "TFCNetObjective", "fold_tfcnet"]
