"""rank-crashed and rank-stuck. One often follows from the other, so they are judged together."""

from nbguard.diagnoses.ranks.crashed import RANK_CRASHED
from nbguard.diagnoses.ranks.stuck import RANK_STUCK

__all__ = ["RANK_CRASHED", "RANK_STUCK"]
