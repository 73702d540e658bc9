"""The PyTorch models of the benchmarks. Each returns its loss."""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    """`layers.block` with the norms last, as BERT has them."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x, bias):
        parts = self.qkv(x).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)
        x = self.norm1(x + self.out(mixed))
        return self.norm2(x + self.down(F.gelu(self.up(x), approximate="tanh")))


class Bert(nn.Module):
    """The twin of the `bert.Bert` that it is given."""

    def __init__(self, like):
        super().__init__()
        self.like, width = like, like.width
        self.tokens = nn.Embedding(like.vocabulary, width)
        self.positions = nn.Parameter(torch.zeros(like.sequence, width))
        self.norm = nn.LayerNorm(width)
        self.blocks = nn.ModuleList(Block(width, like.heads) for _ in range(like.depth))
        self.head, self.head_norm = nn.Linear(width, width), nn.LayerNorm(width)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens, mask, labels):
        x = self.norm(self.tokens(tokens) + self.positions)
        bias = (mask[:, None, None] - 1).to(x.dtype) * 1000
        for block in self.blocks:
            x = block(x, bias)
        x = self.head_norm(F.gelu(self.head(x[:, : self.like.masked]), approximate="tanh"))
        return F.cross_entropy(F.linear(x, self.tokens.weight).flatten(0, 1), labels.flatten())

    def batch(self, size):
        like = self.like
        tokens = torch.randint(like.vocabulary, (size, like.sequence))
        return tokens, torch.ones_like(tokens), tokens[:, : like.masked].clone()


def _normalised(inputs, outputs, size, stride):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.first = _normalised(inputs, outputs, 3, stride)
        self.second = _normalised(outputs, outputs, 3, 1)
        self.skip = nn.Identity() if stride == 1 else _normalised(inputs, outputs, 1, stride)

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.skip(x)).relu()


class ResNet20(nn.Module):
    """For images of 32 x 32."""

    def __init__(self):
        super().__init__()
        widths = [16] * 4 + [32] * 3 + [64] * 3
        self.stem = _normalised(3, 16, 3, 1)
        self.blocks = nn.Sequential(*map(Residual, widths, widths[1:]))
        self.head = nn.Linear(64, 10)

    def forward(self, images, labels):
        features = self.blocks(self.stem(images).relu()).mean((2, 3))
        return F.cross_entropy(self.head(features), labels)

    def batch(self, size):
        return torch.randn(size, 3, 32, 32), torch.randint(10, (size,))
