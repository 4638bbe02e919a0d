"""Single steps, and a stand-in for CUDA graphs."""

import numpy as np

from liger_models.data import Document, collate
from liger_models.training.memory.plan import StepPlan
from liger_models.training.objective import next_token_loss
from liger_models.training.step import TrainStep


def batch_of(*lengths, seed=0):
    draw = np.random.default_rng([seed, *lengths])
    return collate([Document(draw.integers(5, 40, n), np.arange(n) >= n // 2) for n in lengths])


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
