"""How large the experiments are: as in the papers, or cut down for two CPU cores."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

ODE_MODELS = {
    "cnn": "CNN",
    "odenet": "ODENet",
    "neural-sde": "Neural SDE",
    "tisode": "TisODE",
    "sodef": "SODEF",
    "sonet": "SONet",
    "apode": "APODE",
    "tisode-apode": "TisODE + APODE",
    "multi-apode": "Multi-APODE",
    "apode-star": "APODE*",
    "ode-ensemble": "ODE ensemble",
}
DENSE_MODELS = {
    "resnet": "ResNet",
    "densenet": "DenseNet",
    "standard-cnn": "Standard CNN",
    "ensemble-cnn": "Ensemble CNN",
    "dense-ensemble": "DCC-ECNN, uncrossed",
    "dcc-ecnn": "DCC-ECNN",
}
SEEDS = (0, 1, 2)

_COMPARED = ("odenet", "apode", "ensemble-cnn", "dense-ensemble", "dcc-ecnn")
"""The two questions are about these, so they get every seed at any scale."""


@dataclass(frozen=True)
class Run:
    model: str
    data: str
    seed: int
    options: dict[str, Any]
    """For `train`."""
    images: int
    """How many test images it is measured on."""
    label: str = ""

    @property
    def name(self) -> str:
        return f"{self.model}{self.label}-{self.seed}"


@dataclass(frozen=True)
class Family:
    """Models that share a table, and so a budget."""

    models: tuple[str, ...]
    data: tuple[str, ...]
    options: dict[str, Any]
    images: int
    sizes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Changes to each model's architecture."""
    repeated: tuple[str, ...] = (*ODE_MODELS, *DENSE_MODELS)
    arc_images: int = 0

    def runs(self) -> Iterator[Run]:
        for data in self.data:
            for seed in SEEDS:
                for model in self.models:
                    if seed == 0 or model in self.repeated:
                        options = self.options | {"architecture": self.sizes.get(model, {})}
                        yield Run(model, data, seed, options, self.images)


FULL_RUN = {"preset": "paper", "precision": "fp32"}
# So short a run gets much further with Muon than with the papers' optimisers.
SHORT_RUN = {"preset": "small", "precision": "fp32", "optimizer": "muon", "learning_rate": 0.01, "weight_decay": 0.1}
NARROW = {"channels": 16, "groups": 4}

# Each has within 5% of DCC-ECNN's 118,330 parameters.
_DENSE_SIZES = {
    "resnet": {"width": 26},
    "densenet": {"growth": 16, "depths": [5]},
    "standard-cnn": {"width": 26},
    "ensemble-cnn": {"width": 14},
    "dense-ensemble": {"growth": 20, "depths": [1, 2, 3]},
    "dcc-ecnn": {"growth": 16, "depths": [1, 2, 3]},
}

SCALES = {
    "paper": {
        "apode": Family(tuple(ODE_MODELS), ("mnist", "svhn", "cifar10"), FULL_RUN, 10_000, arc_images=1000),
        "dcc-ecnn": Family(tuple(DENSE_MODELS), ("cifar10", "cifar100"), FULL_RUN, 10_000),
    },
    "reduced": {
        "apode": Family(
            tuple(ODE_MODELS),
            ("mnist",),
            SHORT_RUN | {"epochs": 1},
            images=500,
            sizes=dict.fromkeys(ODE_MODELS, NARROW),
            repeated=_COMPARED,
            arc_images=200,
        ),
        "dcc-ecnn": Family(
            tuple(DENSE_MODELS),
            ("cifar10",),
            SHORT_RUN | {"epochs": 3, "batch_size": 128},
            images=1000,
            sizes={model: size | {"stem_channels": 32} for model, size in _DENSE_SIZES.items()},
            repeated=_COMPARED,
        ),
    },
}
