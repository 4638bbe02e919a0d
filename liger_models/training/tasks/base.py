"""What the training loop asks of a task. The base class is supervised fine-tuning."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor

from liger_models.data import Loader, Step
from liger_models.losses.reductions import LossAndMetrics
from liger_models.model import Model
from liger_models.training.objective import Batch, Count, Metrics, next_token_loss
from liger_models.training.parallel import Ranks
from liger_models.training.tasks.reference import Reference
from liger_models.training.tasks.scoring import inputs
from liger_models.training.tasks.settings import TaskSettings

S = TypeVar("S", bound=TaskSettings)


@dataclass
class Task(Generic[S]):
    settings: S
    model: Model
    reference: Reference | None  # or the teacher
    ranks: Ranks
    output_router_logits: bool | None

    def __post_init__(self) -> None:
        self.state: Any = None  # what a checkpoint must keep for the next step, as JSON
        self.remarks = ""  # to print with the next line of metrics

    def prepare(self, step: Step, loader: Loader, done: int) -> Step:
        """Completes one of `loader`'s steps with what depends on the weights after `done` steps of training."""
        return step

    def stored_state(self, state: Any) -> Any:
        """What a checkpoint keeps of a step's `state`. Every rank calls this."""
        return state

    def prepare_on_meta(self, batch: Batch) -> None:
        """Allocates what `prepare` does at most, on the meta device. `batch` is the largest micro-batch."""

    def objective(self, model: Any, batch: Batch, num_labels: Count) -> Metrics:
        return next_token_loss(model, batch, num_labels, accuracy=True, balance=self.output_router_logits)

    def forward(self, batch: Batch, num_labels: Count, loss: Callable[[Tensor, Tensor], LossAndMetrics]) -> Metrics:
        """Runs the model with `loss` in place of the cross-entropy. `num_labels` weighs the routers' balance loss."""
        out = self.model(
            **inputs(batch),
            num_items_in_batch=num_labels,
            output_router_logits=self.output_router_logits,
            score=lambda hidden, labels: loss(hidden, labels)._asdict(),
        )
        return {"loss": out["loss"], **out["metrics"]}
