"""Scoring and searching with any model. Nothing here imports torch."""

from reid_fast.evaluation.metrics import RankMetrics, rank_metrics

__all__ = ["RankMetrics", "rank_metrics"]
