"""The classes that the pickles in tests/data name. Their names and their forwards must stay as they are."""

import torch
import torch.nn.functional as F
from torch import nn

import cupy_rmsnorm.torch as ours


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(32, 1e-6), nn.LayerNorm(32)
        self.mix, self.gate, self.up = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        x = x + self.mix(self.first_norm(x))
        hidden = self.second_norm(x)
        return x + F.silu(self.gate(hidden)) * self.up(hidden)


class Neighbours(nn.Module):
    """It calls each function, and gives each option, that came with version 0.2."""

    def __init__(self):
        super().__init__()
        self.weight, self.table = nn.Parameter(torch.randn(32)), torch.randn(2, 8)

    def forward(self, x):
        cos, sin = self.table
        y = ours.rotary_rms_norm(x, cos, sin, (32,), self.weight, interleaved=True, rotary_dim=16, stepwise=True)
        y, total = ours.add_modulated_norm(y, x, x[:, :1], x[:, 1:2], (32,), x_scale=self.weight, centered=True)
        y, total = ours.add_layer_norm(y, total, (32,), self.weight)
        y = ours.rms_norm(y.transpose(1, 2), (32,), self.weight, axis=1, post_activation="silu")
        return y.transpose(1, 2) + total


class Images(nn.Module):
    """It calls each function, and gives each option, that came with version 0.3."""

    def __init__(self):
        super().__init__()
        self.norm, self.table = ours.GroupNorm(2, 4, post_activation="silu"), torch.randn(2, 8)

    def forward(self, x):
        cos, sin = self.table
        y = ours.rotary_rms_norm(self.norm(x), cos, sin, (32,), rotary_dim=16, rotate_first=True)
        return y + x
