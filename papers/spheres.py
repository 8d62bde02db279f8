"""Concentric spheres in 1 and 2 dimensions, which no ODE flow can pull apart: ODENet against APODE."""

from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional

from .command import parser_for, run, save_plot, table
from .flows import FUNCTIONS, Flow


def spheres(count: int, dimensions: int) -> tuple[Tensor, Tensor]:
    """Points within 0.5 of the origin have the target -1, and those from 1 to 1.5 away have 1."""
    outer = torch.arange(count) % 2
    radii = outer + 0.5 * torch.rand(count)
    return functional.normalize(torch.randn(count, dimensions)) * radii[:, None], 2.0 * outer - 1


def fit(functions: int, dimensions: int, steps: int) -> tuple[list[float], float, Tensor, Tensor]:
    """The losses, the accuracy on fresh points and paths, and some of those points' trajectories and targets."""
    flow, readout = Flow(functions, dimensions), nn.Linear(dimensions, 1)
    optimizer, losses = torch.optim.Adam([*flow.parameters(), *readout.parameters()], 0.01), []
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        points, targets = spheres(128, dimensions)
        loss = functional.mse_loss(readout(flow(points)[-1])[:, 0], targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    right = []
    with torch.no_grad():
        for _ in range(20):
            points, targets = spheres(200, dimensions)
            states = flow(points)
            right.append((readout(states[-1])[:, 0].sign() == targets).float().mean().item())
    return losses, float(np.mean(right)), states, targets


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args(arguments)
    figure, rows = Figure(figsize=(10, 6), layout="constrained"), []
    for dimensions, (curves, *pictures) in zip((1, 2), figure.subplots(2, 3), strict=True):
        for number, ((name, functions), picture) in enumerate(zip(FUNCTIONS.items(), pictures, strict=True)):
            found = []
            for seed in range(given.seeds):
                torch.manual_seed(seed)
                found.append(fit(functions, dimensions, given.steps))
                curves.plot(found[-1][0], color=f"C{number}", linewidth=0.6, label=None if seed else name)
            rows.append([f"{dimensions}-D", name, ", ".join(f"{100 * each[1]:.1f}" for each in found)])
            _, _, states, targets = found[0]
            for target, colour in ((-1, "C3"), (1, "C2")):
                own = states[:, targets == target]
                if dimensions == 1:
                    picture.plot(np.linspace(0, 1, len(own)), own[:, :30, 0], color=colour, linewidth=0.6)
                else:
                    picture.scatter(*own[-1].T, s=6, color=colour)
            picture.set(title=f"{name}: {'z against t' if dimensions == 1 else 'z(1)'}, inner sphere in red")
            picture.title.set_fontsize(10)
        curves.set(title=f"{dimensions}-D: training loss", xlabel="step")
        curves.legend()
    print(table(["Spheres", "Model", "Accuracy of each seed"], rows))
    save_plot(figure, given.out / "spheres.png")


if __name__ == "__main__":
    run(main)
