"""Train a small transformer with forward mode and with a second derivative, beside PyTorch's math backend.

    python examples/derivatives.py [--steps 100] [--length 64]

MeanFlow learns to turn noise into sine waves in one step, and takes its target from a Jacobian-vector product. A critic
learns to tell the waves from noise, under a penalty on its gradient. Each is trained twice from the same seed, and the
program fails if the two losses ever differ by more than 1%.
"""

import argparse
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import foveal

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH, WIDTH, HEADS, LAYERS = 8, 64, 2, 2
TOLERANCE = 0.01

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def math_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend, self.qkv, self.out = attend, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).unbind(2)
        x = x + self.out(self.attend(q, k, v).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """From `(batch, length)` samples, and two times for each row, to one number for each sample."""

    def __init__(self, attend: Attend, length: int) -> None:
        super().__init__()
        self.embed, self.positions = nn.Linear(3, WIDTH), nn.Parameter(torch.randn(length, WIDTH))
        self.layers = nn.Sequential(*[Block(attend) for _ in range(LAYERS)], nn.Linear(WIDTH, 1))

    def forward(self, x: Tensor, start: Tensor, end: Tensor) -> Tensor:
        features = torch.stack(torch.broadcast_tensors(x, start, end), 2)
        return self.layers(self.embed(features) + self.positions).squeeze(2)


def mean_flow_loss(model: Transformer, waves: Tensor, noise: Tensor) -> Tensor:
    """The model gives the mean velocity between two times. Its target is `velocity - (end - start) * d(model)/dt`."""
    start, end = torch.rand(2, BATCH, 1, device=DEVICE).sort(0).values
    velocity = noise - waves
    primals = waves + end * velocity, start, end
    mean, change = torch.func.jvp(model, primals, (velocity, torch.zeros_like(start), torch.ones_like(end)))
    return (mean - (velocity - (end - start) * change).detach()).square().mean()


def penalised_critic_loss(model: Transformer, waves: Tensor, noise: Tensor) -> Tensor:
    """A GAN's logistic loss, with the R1 penalty on the gradient at real samples."""
    no_time = waves.new_zeros(BATCH, 1)
    real, fake = (model(x, no_time, no_time).mean(1) for x in (waves.requires_grad_(), noise))
    (gradient,) = torch.autograd.grad(real.sum(), waves, create_graph=True)
    return (nn.functional.softplus(-real) + nn.functional.softplus(fake) + gradient.square().sum(1)).mean()


def train(attend: Attend, loss_of: Callable[..., Tensor], steps: int, length: int) -> list[float]:
    torch.manual_seed(0)
    model = Transformer(attend, length).to(DEVICE)
    optimiser, angles = torch.optim.Adam(model.parameters(), 1e-3), torch.linspace(0, 4 * math.pi, length)
    losses = []
    for _ in range(steps):
        waves = (angles + 2 * math.pi * torch.rand(BATCH, 1)).sin().to(DEVICE)
        loss = loss_of(model, waves, torch.randn_like(waves))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=64)
    args = parser.parse_args()
    for name, loss_of in ("MeanFlow", mean_flow_loss), ("Gradient penalty", penalised_critic_loss):
        ours, theirs = (train(f, loss_of, args.steps, args.length) for f in (foveal.attention, math_attention))
        print(f"{name}\n{'step':>6}{'foveal':>10}{'math':>10}")
        for step in sorted({*range(0, args.steps, max(args.steps // 5, 1)), args.steps - 1}):
            print(f"{step:6}{ours[step]:10.5f}{theirs[step]:10.5f}")
        gaps = [abs(one / other - 1) for one, other in zip(ours, theirs, strict=True)]
        print(f"largest relative difference: {max(gaps):.1e}\n")
        if not all(gap <= TOLERANCE for gap in gaps):
            raise SystemExit(f"{name}: the losses differ by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
