"""What the samples of the first release recorded of each model."""

import torch


def results(model, arguments):
    """The output in inference; then that of a training step, and all that the step changes."""
    inference = model.eval()(*arguments).detach()
    training = model.train()(*arguments)
    training.sin().sum().backward()
    gradients = [each.grad for each in model.parameters()]  # an optimiser's state has this order
    tensors = [inference, training.detach(), *gradients, *model.buffers()]
    return torch.cat([each.flatten() for each in tensors])
