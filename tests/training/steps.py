"""Single steps, and a stand-in for CUDA graphs."""

from liger_models.training.memory.plan import StepPlan
from liger_models.training.objective import next_token_loss
from liger_models.training.step import TrainStep


def train_step(model, optimizer, batches, *, num_labels, max_grad_norm, objective=next_token_loss, **plan):
    step = TrainStep(model, optimizer, StepPlan(**plan), max_grad_norm=max_grad_norm, objective=objective)
    return step(batches, num_labels)


class EagerRecorder:
    """Stands in for `Recorder` on a CPU. A replay runs the function again, on the same input tensors."""

    def __init__(self, device):
        self.device = device

    def warm_up(self, run):
        return run()

    def record(self, run):
        return run

    def borrow(self, output):
        return output

    def release(self):
        pass

    def pool_exceeds_free_memory(self):
        return False


def tensors(optimizer):
    return [tensor.detach().clone() for param, state in optimizer.state.items() for tensor in (param, *state.values())]
