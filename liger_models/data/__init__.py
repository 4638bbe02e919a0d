"""Training data: `prepare` makes a corpus from files or rows, and `Loader` batches it into steps. See docs/data.md."""

from liger_models.data import builtin
from liger_models.data.corpus import Corpus, Document
from liger_models.data.loader import Loader, Step, collate
from liger_models.data.preparation import prepare, texts
from liger_models.data.report import Report

__all__ = ["Corpus", "Document", "Loader", "Report", "Step", "builtin", "collate", "prepare", "texts"]
