"""Every model by name, each at the papers' size and at one for a CPU."""

import math
from dataclasses import dataclass, replace
from typing import Any

from ..runtime.errors import InputError
from .models import ApodeConfig, ConvNetConfig, DccEcnnConfig, ModelConfig, SodefConfig, SonetConfig
from .recipes import Recipe


@dataclass(frozen=True)
class Preset:
    config: ModelConfig
    recipe: Recipe
    image_budget: int | None = None
    """On a large data set, stop after the epoch that has shown the model this many images."""

    def recipe_for(self, images: int) -> Recipe:
        if self.image_budget is None:
            return self.recipe
        epochs = min(self.recipe.epochs, math.ceil(self.image_budget / images))
        return self.recipe.model_copy(update={"epochs": epochs})


_SHORT_RUN: dict[str, Any] = {"schedule": "one-cycle", "batch_size": 64, "epochs": 40, "attack_steps": 3}
_APODE = Recipe(
    optimizer="adam", learning_rate=0.001, schedule="steps", batch_size=128, epochs=100, augmentation="noise"
)
_DCC_ECNN = Recipe(
    optimizer="sgd", learning_rate=0.1, schedule="cosine", batch_size=128, epochs=200, augmentation="crop-flip-rotate"
)


def _like_apode(config: ApodeConfig | SodefConfig | SonetConfig) -> dict[str, Preset]:
    small = config.model_copy(update={"channels": 32, "groups": 8, "downsamplings": 2})
    recipe = _APODE.model_copy(update=_SHORT_RUN | {"learning_rate": 0.01})
    return {"small": Preset(small, recipe, 110_000), "paper": Preset(config, _APODE)}


def _like_dcc_ecnn(config: DccEcnnConfig | ConvNetConfig, **small: Any) -> dict[str, Preset]:
    paper = Preset(config, _DCC_ECNN)
    recipe = _DCC_ECNN.model_copy(update=_SHORT_RUN)
    return {
        "small": replace(paper, config=config.model_copy(update=small), recipe=recipe, image_budget=390_000),
        "paper": paper,
    }


_ONE_FUNCTION: dict[str, Any] = {"probabilities": (1.0,)}
_TISODE: dict[str, Any] = {"time_channel": False, "steady_state": 0.01}

# DCC-ECNN's baselines are sized to have as many parameters as it has.
_MODELS = (
    _like_apode(ApodeConfig()),
    _like_apode(ApodeConfig(name="multi-apode", probabilities=(0.25,) * 4)),
    _like_apode(ApodeConfig(name="odenet", **_ONE_FUNCTION)),
    _like_apode(ApodeConfig(name="tisode", **_ONE_FUNCTION, **_TISODE)),
    _like_apode(ApodeConfig(name="tisode-apode", **_TISODE)),
    _like_apode(ApodeConfig(name="apode-star", members=4)),
    _like_apode(ApodeConfig(name="ode-ensemble", ensemble=True)),
    _like_apode(ApodeConfig(name="neural-sde", noise=0.3, **_ONE_FUNCTION)),
    _like_apode(SodefConfig()),
    _like_apode(SonetConfig()),
    _like_apode(ApodeConfig(name="cnn", steps=1, time_channel=False, **_ONE_FUNCTION)),
    _like_dcc_ecnn(DccEcnnConfig(), growth=16, depths=(3, 4, 5)),
    _like_dcc_ecnn(DccEcnnConfig(name="dense-ensemble", growth=37, cross_connected=False), growth=19, depths=(3, 4, 5)),
    _like_dcc_ecnn(
        DccEcnnConfig(name="densenet", depths=(13,), cross_connected=False, final_norm=True), growth=17, depths=(9,)
    ),
    _like_dcc_ecnn(ConvNetConfig(name="resnet", width=130, residual=True), width=52),
    _like_dcc_ecnn(ConvNetConfig(width=131), width=53),
    _like_dcc_ecnn(ConvNetConfig(name="ensemble-cnn", width=75, members=3), width=29),
)
PRESETS = {presets["paper"].config.name: presets for presets in _MODELS}


def find_preset(model: str, preset: str) -> Preset:
    if model not in PRESETS:
        raise InputError(f"there is no model {model!r}; choose from: {', '.join(PRESETS)}")
    if preset not in PRESETS[model]:
        raise InputError(f"there is no preset {preset!r}; choose from: {', '.join(PRESETS[model])}")
    return PRESETS[model][preset]
