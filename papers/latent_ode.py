"""A latent ODE, with and without APODE, that reconstructs |A sin(pi t / 2)| from 50 noisy, irregular points."""

from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from .command import parser_for, run, save_plot, table
from .flows import FUNCTIONS, Flow

_END, _POINTS, _LATENT, _HIDDEN, _GRID = 5, 50, 4, 32, 40
_NOISY_SHARE = 0.1
_DEVIATION = 0.3
"""Of an observation, as the likelihood assumes it."""


def truth(amplitudes: Tensor, times: Tensor) -> Tensor:
    return (amplitudes * torch.sin(0.5 * torch.pi * times)).abs()


def series(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Amplitudes, times and observations. A tenth of the points get uniform noise from 0 to 2."""
    amplitudes, times = 1 + torch.rand(count, 1), (_END * torch.rand(count, _POINTS)).sort().values
    noise = 2 * torch.rand(times.shape) * (torch.rand(times.shape) < _NOISY_SHARE)
    return amplitudes, times, truth(amplitudes, times) + noise


class LatentOde(nn.Module):
    """Chen et al. 2018: a recurrent network reads the series backwards into z(0), and an ODE unrolls it."""

    def __init__(self, functions: int) -> None:
        super().__init__()
        self.reader, self.start = nn.GRU(2, _HIDDEN, batch_first=True), nn.Linear(_HIDDEN, 2 * _LATENT)
        self.flow = Flow(functions, _LATENT, end=_END, steps=_GRID)
        self.decoder = nn.Sequential(nn.Linear(_LATENT, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, 1))

    def forward(self, times: Tensor, values: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """The reconstruction at the times `wanted`, and the divergence of z(0) from its prior."""
        _, (summary,) = self.reader(torch.stack([times / _END, values], dim=2).flip(1))
        mean, log_variance = self.start(summary).chunk(2, dim=1)
        states = self.flow(mean + self.training * torch.randn_like(mean) * (log_variance / 2).exp()).transpose(0, 1)
        # Euler's solution is a straight line between its steps.
        place = (wanted * _GRID / _END).clamp(max=_GRID - 1e-3)
        rows, step = torch.arange(len(states))[:, None], place.long()
        between = states[rows, step].lerp(states[rows, step + 1], place.frac()[..., None])
        return self.decoder(between)[..., 0], (mean**2 + log_variance.exp() - log_variance - 1).sum(dim=1) / 2


def fit(functions: int, steps: int) -> LatentOde:
    model = LatentOde(functions)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        _, times, values = series(32)
        found, divergence = model(times, values, times)
        optimizer.zero_grad()
        (((found - values) / _DEVIATION).square().sum(dim=1) / 2 + divergence).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 100)
        optimizer.step()
        schedule.step()
    return model.eval()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args(arguments)
    torch.manual_seed(2**31)
    (amplitudes, times, values), dense = series(200), torch.linspace(0, _END, 200).expand(200, -1)
    figure, rows = Figure(figsize=(9, 3.4), layout="constrained"), []
    for (name, functions), axes in zip(FUNCTIONS.items(), figure.subplots(1, 2, sharey=True), strict=True):
        title, errors = "Latent ODE" + " + APODE" * (name == "APODE"), []
        axes.scatter(times[0], values[0], s=10, color="grey", label="observed")
        axes.plot(dense[0], truth(amplitudes, dense)[0], "k--", linewidth=1, label="true")
        for seed in range(given.seeds):
            torch.manual_seed(seed)
            model = fit(functions, given.steps)
            with torch.no_grad():
                found = torch.stack([model(times, values, dense)[0] for _ in range(10)])  # On ten paths.
            errors.append((found - truth(amplitudes, dense)).square().mean().sqrt().item())
            axes.plot(dense[0], found[0, 0], color="C0", linewidth=1, label=None if seed else "each seed")
        axes.set(title=title, xlabel="t")
        rows.append([title, ", ".join(f"{error:.3f}" for error in errors)])
    figure.axes[0].legend()
    print(table(["Model", "RMS error against the true curve, for each seed"], rows))
    save_plot(figure, given.out / "latent-ode.png")


if __name__ == "__main__":
    run(main)
