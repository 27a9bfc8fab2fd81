"""A decoder that reads float frames, with a loss of the user's, against the plain loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slimskip.layers.torch import Decoder


class Step(nn.GRUCell):
    def forward(self, frame, state, context):
        return (state := super().forward(frame, state)), state


def case(mode, **options):
    torch.manual_seed(0)
    frames, targets = torch.randn(2, 3, 7, 4, dtype=torch.float64, requires_grad=True)
    return Decoder(Step(4, 6), nn.Linear(6, 4), mode=mode, **options).double(), frames, targets


def loop(decoder, frames, forced):
    state, outputs = None, [frames[:, 0]]
    for frame, is_forced in zip(frames.unbind(1), forced.unbind(1), strict=True):
        state = decoder.step(torch.where(is_forced[:, None], frame, outputs[-1]), state, None)[0]
        outputs.append(decoder.head(state))
    return torch.stack(outputs[1:], 1)


@pytest.mark.parametrize("mode", ["lean", "fast", "plain"])
@pytest.mark.parametrize("chance", [1, 0.5, 0])
def test_the_loss_and_all_gradients_are_the_loops(mode, chance):
    decoder, frames, targets = case(mode, loss=nn.MSELoss(reduction="none"))
    forced, mask = torch.rand(3, 7) < chance, torch.rand(3, 7) < 0.8
    expected = F.mse_loss(loop(decoder, frames, forced)[mask], targets[mask])
    padded = torch.where(mask[..., None], targets, torch.nan)
    found = decoder(
        frames, targets=padded, mask=mask, teacher_forcing=1.0 if chance == 1 else forced
    )
    sources = [frames, targets, *decoder.parameters()]
    torch.testing.assert_close(*([x, *torch.autograd.grad(x, sources)] for x in (found, expected)))


def test_frames_can_be_classified_and_generated():
    decoder, frames, _ = case("lean")
    labels, everywhere = torch.randint(4, (3, 7)), torch.ones(3, 7, dtype=torch.bool)
    expected = F.cross_entropy(loop(decoder, frames, everywhere).mT, labels)
    torch.testing.assert_close(decoder(frames, targets=labels), expected)
    generated = decoder.generate(frames[:, 0], max_steps=7)
    torch.testing.assert_close(generated.tokens, loop(decoder, frames, ~everywhere))
    assert generated.lengths.tolist() == [7] * 3


def test_misuse_of_frames_is_refused():
    decoder, frames, targets = case("lean", loss=nn.MSELoss())
    with pytest.raises(ValueError, match='reduction="none"'):
        decoder(frames, targets=targets)
    with pytest.raises(ValueError, match="`end_token` needs tokens"):
        decoder.generate(frames[:, 0], max_steps=2, end_token=1)
    decoder.head = nn.Identity()
    with pytest.raises(ValueError, match="frames of the inputs' shape"):
        decoder(frames, teacher_forcing=0)
