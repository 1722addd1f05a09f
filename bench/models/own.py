"""Small models of our own, each in the idiom of a well-known code base. None is written with a fuser in mind."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _angles(tokens: int, head: int) -> Tensor:
    return torch.outer(torch.arange(tokens).float(), 10_000 ** -(torch.arange(0, head, 2) / head))


def _attended(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
    """Each is (batch, tokens, heads, head)."""
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    y = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=q.size(1) != k.size(1))
    return y.transpose(1, 2).contiguous().flatten(2)


def _bare_norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, (x.size(-1),))


class _NanoBlock(nn.Module):
    def __init__(self, width: int, head: int) -> None:
        super().__init__()
        self.head = head
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        a, b = x[..., : self.head // 2], x[..., self.head // 2 :]
        return torch.cat([a * cos + b * sin, a * (-sin) + b * cos], 3).to(x.dtype)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        batch, tokens, _ = x.shape
        h = _bare_norm(x)
        q, k, v = (linear(h).view(batch, tokens, -1, self.head) for linear in (self.q, self.k, self.v))
        q, k = self.rotated(q, cos, sin), self.rotated(k, cos, sin)
        x = x + self.out(_attended(_bare_norm(q), _bare_norm(k), v, is_causal=True))
        return x + self.down(F.relu(self.up(_bare_norm(x))).square())  # type: ignore[no-any-return]


class Nano(nn.Module):
    """nanochat's style: no norm module, q and k rotated before their norms, and squared ReLU."""

    cos: Tensor
    sin: Tensor

    def __init__(self, width: int, head: int, layers: int, tokens: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_NanoBlock(width, head) for _ in range(layers))
        angles = _angles(tokens, head)[None, :, None]
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, self.cos[:, : x.size(1)], self.sin[:, : x.size(1)])
        return x


class _WideNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(torch.mean(wide * wide, dim=-1, keepdim=True) + 1e-5)).type_as(x) * self.weight


class _FastBlock(nn.Module):
    def __init__(self, width: int, head: int, hidden: int) -> None:
        super().__init__()
        self.head, self.sizes = head, [width, width // 4, width // 4]
        self.qkv, self.out = nn.Linear(width, sum(self.sizes), bias=False), nn.Linear(width, width, bias=False)
        self.gate, self.up = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        self.attention_norm, self.mlp_norm = _WideNorm(width), _WideNorm(width)

    def rotated(self, x: Tensor, table: Tensor) -> Tensor:
        pairs = x.float().reshape(*x.shape[:-1], -1, 2)
        table = table.view(1, pairs.size(1), 1, pairs.size(3), 2)
        first = pairs[..., 0] * table[..., 0] - pairs[..., 1] * table[..., 1]
        second = pairs[..., 1] * table[..., 0] + pairs[..., 0] * table[..., 1]
        return torch.stack([first, second], -1).flatten(3).type_as(x)

    def forward(self, x: Tensor, table: Tensor) -> Tensor:
        batch, tokens, _ = x.shape
        parts = self.qkv(self.attention_norm(x)).split(self.sizes, dim=-1)
        q, k, v = (each.view(batch, tokens, -1, self.head) for each in parts)
        x = x + self.out(_attended(self.rotated(q, table), self.rotated(k, table), v, is_causal=True))
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))  # type: ignore[no-any-return]


class Fast(nn.Module):
    """gpt-fast's style: packed q, k and v, and neighbouring pairs rotated in float32 from one table."""

    table: Tensor

    def __init__(self, width: int, head: int, hidden: int, layers: int, tokens: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_FastBlock(width, head, hidden) for _ in range(layers))
        angles = _angles(tokens, head)
        self.register_buffer("table", torch.stack([angles.cos(), angles.sin()], -1))

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, self.table[: x.size(1)])
        return x


class _DiffusionBlock(nn.Module):
    def __init__(self, width: int, head: int) -> None:
        super().__init__()
        self.head = head
        self.attention_norm, self.mlp_norm = (nn.LayerNorm(width, 1e-6, elementwise_affine=False) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition).chunk(6, dim=1)
        h = self.attention_norm(x) * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)
        q, k, v = self.qkv(h).reshape(*x.shape[:2], 3, -1, self.head).permute(2, 0, 3, 1, 4).unbind(0)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape)
        x = x + gate.unsqueeze(1) * self.out(attended)
        h = self.mlp_norm(x) * (1 + mlp_scale.unsqueeze(1)) + mlp_shift.unsqueeze(1)
        return x + mlp_gate.unsqueeze(1) * self.mlp(h)  # type: ignore[no-any-return]


class Diffusion(nn.Module):
    """DiT's style: AdaLN with a gate on each branch."""

    def __init__(self, width: int, head: int, layers: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_DiffusionBlock(width, head) for _ in range(layers))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, condition)
        return x


class _GatedNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        wide = (x * F.silu(z)).float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5) * self.weight).to(x.dtype)


class _MambaBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.gated_norm = _WideNorm(width), _GatedNorm(2 * width)
        self.into, self.out = nn.Linear(width, 4 * width, bias=False), nn.Linear(2 * width, width, bias=False)
        self.scan = nn.Linear(2 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        z, inner = self.into(self.norm(x)).chunk(2, dim=-1)
        return x + self.out(self.gated_norm(self.scan(inner), z))  # type: ignore[no-any-return]


class Mamba(nn.Module):
    """Mamba-2's style: a gated norm that rounds its product first.

    A linear layer stands for the convolution and the scan, which have kernels of their own and so are no glue.
    """

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_MambaBlock(width) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x
