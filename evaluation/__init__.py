"""BraTS scoring, as the official tools of each edition do it. No torch. See docs/evaluation.md."""

from crswin_nnunet.evaluation.comparison import compare
from crswin_nnunet.evaluation.conventions import choose_protocol, default_protocol
from crswin_nnunet.evaluation.folders import evaluate
from crswin_nnunet.evaluation.protocols import PROTOCOLS, Protocol, get_protocol
from crswin_nnunet.evaluation.ranking import Comparison, rank_methods
from crswin_nnunet.evaluation.results import CaseResult, Evaluation
from crswin_nnunet.evaluation.scoring import Scorer, Scores, score_arrays

__all__ = [
    "PROTOCOLS",
    "CaseResult",
    "Comparison",
    "Evaluation",
    "Protocol",
    "Scorer",
    "Scores",
    "choose_protocol",
    "compare",
    "default_protocol",
    "evaluate",
    "get_protocol",
    "rank_methods",
    "score_arrays",
]
