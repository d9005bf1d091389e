"""Small models for the PyTorch programs. A training step of either keeps an H100 busy for about 10 ms."""

import torch
from torch import nn
from torch.nn import functional

WIDTH, WORDS, LENGTH, BATCH = 1536, 2048, 512, 24


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)])
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


def language_model(block=Block, head=None):
    layers = [nn.Embedding(WORDS, WIDTH), *(block() for _ in range(2)), head or nn.Linear(WIDTH, WORDS)]
    return nn.Sequential(*layers).cuda()


def tokens():
    return torch.randint(WORDS, (BATCH, LENGTH), device="cuda")


def trainer(model):
    """A function that takes one step of training on inputs and their targets, and gives the loss."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def train(inputs, targets):
        with torch.autocast("cuda", torch.bfloat16):
            loss = functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return train


def image_model():
    layers = [nn.Conv2d(3, 256, 4, 4)]
    for _ in range(6):
        layers += [nn.Conv2d(256, 256, 3, padding=1), nn.BatchNorm2d(256), nn.ReLU()]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 100)]
    return nn.Sequential(*layers).to("cuda", memory_format=torch.channels_last)
