"""A neural ODE on plain vectors: ODENet with one dynamic function, APODE with two."""

import torch
from torch import Tensor, nn

from edgeproof.train.models.solver import Solving, solve

FUNCTIONS = {"ODENet": 1, "APODE": 2}


class Field(nn.Module):
    def __init__(self, size: int, hidden: int) -> None:
        super().__init__()
        layers = nn.Linear(size + 1, hidden), nn.Tanh(), nn.Linear(hidden, hidden), nn.Tanh(), nn.Linear(hidden, size)
        self.layers = nn.Sequential(*layers)

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        return self.layers(torch.cat([t.expand(len(z), 1), z], dim=1))


class Flow(nn.Module):
    def __init__(self, functions: int, size: int, *, end: float = 1, steps: int = 20) -> None:
        super().__init__()
        self.functions = nn.ModuleList(Field(size, 32) for _ in range(functions))
        self.times, self._how = torch.linspace(0, end, steps + 1), Solving()

    def forward(self, start: Tensor) -> Tensor:
        """The state at each of `times`, on a fresh path."""
        states, times = [start], self.times.tolist()
        for step, choice in enumerate(torch.randint(len(self.functions), (len(times) - 1,))):
            states.append(solve([self.functions[choice]], states[-1], *times[step : step + 2], self._how, self))
        return torch.stack(states)
