"""Scoring a model on data or on lm-evaluation-harness's tasks, and checking it against transformers."""

from liger_models.evaluation.perplexity import Scores, evaluate
from liger_models.evaluation.verification import Verdict, verify

__all__ = ["Scores", "Verdict", "evaluate", "verify"]
