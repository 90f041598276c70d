"""PyTorch's Fourier transforms, behind a layer that trains through them."""

import pytest
import torch
from torch import nn
from torch_compare import check_gradients


class FilteredSpectrum(nn.Module):
    def __init__(self, transform):
        super().__init__()
        self.filter = nn.Conv1d(1, 1, 5)
        self.register_buffer("window", torch.hann_window(80))
        self.transform = transform

    def forward(self, x):
        return torch.log(self.transform(self.filter(x[:, None])[:, 0], self.window) + 1)


def centred_powers(x, window):
    return torch.stft(x, 96, 40, 80, window, return_complex=False).pow(2).sum(-1)


def magnitudes_of_frames(x, window):
    return torch.fft.rfft(x.unfold(-1, 80, 30) * window, 128).abs()


@pytest.mark.filterwarnings("ignore:stft with return_complex")
@pytest.mark.parametrize(("transform", "dynamo"), [(centred_powers, False), (magnitudes_of_frames, True)])
def test_gradients_pass_through_the_transform(transform, dynamo, tmp_path):
    torch.manual_seed(0)
    check_gradients(FilteredSpectrum(transform), [torch.randn(3, 1100)], tmp_path, dynamo=dynamo)
