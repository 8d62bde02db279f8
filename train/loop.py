"""The training loop."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from ..compress import Muon
from ..runtime.errors import InputError
from .augment import AUGMENTATIONS
from .data import DeviceImages
from .evaluate import Score, evaluate
from .models import Model
from .objective import Objective
from .processes import ProcessGroup
from .recipes import Recipe
from .state import Epoch, Groups, Position

_SHUFFLE, _MODEL, _IMAGES, _ATTACK, _VALIDATION = range(5)
_SOLVER_FAILURES = ("underflow in dt", "non-finite values in state")
"""torchdiffeq's adaptive solvers give up through assertions."""


class Loop:
    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        classes: int,
        data: DeviceImages,
        validation: DeviceImages,
        seed: int,
        group: ProcessGroup,
    ) -> None:
        self._model, self._recipe, self._classes, self._seed, self._group = model, recipe, classes, seed, group
        self._data, self._validation = data, validation
        self._optimizers = _optimizers(model, recipe)
        self.best: dict[str, Tensor] = {}
        """The weights of the best epoch so far."""
        self.batches = math.ceil(len(data) / recipe.batch_size)
        self.total = recipe.epochs * self.batches

    def run(self, position: Position) -> Iterator[None]:
        """Train the model, advancing `position`, and yield after each step, where a snapshot would resume exactly."""
        objective = self._group.synchronised(Objective(self._model, self._recipe, self._classes))
        begun = time.perf_counter() - position.seconds
        for epoch in range(position.step // self.batches, self._recipe.epochs):
            order = torch.randperm(len(self._data), generator=self._generator(_SHUFFLE, epoch))
            self._model.train()
            # Batches of nearly equal size: a last batch of two images would skew BatchNorm's statistics.
            for rows in order.tensor_split(self.batches)[position.step % self.batches :]:
                with _explaining_failures(position):
                    position.loss_sum += self._step(objective, self._group.share(rows), position)
                    position.step += 1
                    position.seconds = time.perf_counter() - begun
                    if position.step % self.batches == 0:
                        self._end_epoch(position)
                yield

    def tensors(self) -> Groups:
        groups = {"model": self._model.state_dict(), "best": self.best}
        for number, optimizer in enumerate(self._optimizers):
            groups |= {f"optimizer{number}/{index}": own for index, own in optimizer.state_dict()["state"].items()}
        return groups

    def restore(self, groups: Groups) -> None:
        self._model.load_state_dict(groups["model"])
        self.best = groups.get("best", {})
        for number, optimizer in enumerate(self._optimizers):
            prefix = f"optimizer{number}/"
            state = {int(key.removeprefix(prefix)): own for key, own in groups.items() if key.startswith(prefix)}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
            for parameter, own in optimizer.state.items():  # A file holds them channels-first.
                own |= {k: torch.empty_like(parameter).copy_(v) for k, v in own.items() if v.shape == parameter.shape}

    def _step(self, objective: torch.nn.Module, rows: Tensor, position: Position) -> float:
        key, done, device = (position.step, self._group.rank), position.step / self.total, self._group.device
        torch.manual_seed(self._seed_for(_MODEL, *key))  # Dropout and APODE's paths draw on the global generator.
        images, labels = self._data.batch(rows)
        if augment := AUGMENTATIONS.get(self._recipe.augmentation):
            images = augment(images, self._generator(_IMAGES, *key, device=device))
        with position.arithmetic.autocast(device):
            loss = objective(images, labels, done, self._generator(_ATTACK, *key))
        self._model.zero_grad()
        loss.backward()
        if not math.isfinite(value := self._group.mean(loss)):
            raise FloatingPointError("the loss")
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self._rate(position.step)
            optimizer.step()
        return value

    def _end_epoch(self, position: Position) -> None:
        self._model.eval()
        epoch = Epoch(
            number=len(position.history) + 1,
            seconds=position.seconds,
            learning_rate=self._rate(position.step - 1),
            loss=position.loss_sum / self.batches,
            validation=self._group.from_leader(self._validate),
        )
        # An epoch that ended before a model's second stage does not yet hold that model.
        rival = (position.best_epoch * self.batches - 1) / self.total >= self._model.second_stage
        best = position.history[position.best_epoch - 1].validation if rival else None
        if best is None or epoch.validation is None or epoch.validation.merit >= best.merit:
            position.best_epoch = epoch.number
            self.best = {name: tensor.clone() for name, tensor in self._model.state_dict().items()}
        position.history.append(epoch)
        position.loss_sum = 0

    def _validate(self) -> Score | None:
        torch.manual_seed(self._seed_for(_VALIDATION))  # Every epoch meets the same paths.
        if len(self._validation):
            return evaluate(self._model, self._validation, self._recipe.adversarial)
        evaluate(self._model, self._data.first(self._recipe.batch_size))  # Raises if the last step diverged.
        return None

    def _rate(self, step: int) -> float:
        """Each stage of the training has the whole schedule."""
        done, turn = step / self.total, self._model.second_stage
        return self._recipe.rate_at(done / turn if done < turn else (done - turn) / (1 - turn))

    def _seed_for(self, *key: int) -> int:
        return int(np.random.SeedSequence(self._seed, spawn_key=key).generate_state(1)[0])

    def _generator(self, *key: int, device: torch.device | str = "cpu") -> torch.Generator:
        return torch.Generator(device).manual_seed(self._seed_for(*key))


@contextmanager
def _explaining_failures(position: Position) -> Iterator[None]:
    where = f"in epoch {len(position.history) + 1}, at step {position.step + 1:,}"
    advice = "lower --learning-rate" + " or give --precision fp32" * (position.arithmetic.precision != "fp32")
    try:
        yield
    except FloatingPointError as error:
        raise InputError(f"{error} became NaN or infinite {where}: {advice}") from error
    except AssertionError as error:
        if not str(error).startswith(_SOLVER_FAILURES):
            raise
        raise InputError(f"the ODE diverged {where}: {advice}") from error
    except torch.OutOfMemoryError as error:
        raise InputError(f"the GPU ran out of memory {where}: lower --batch-size") from error


def _optimizers(model: Model, recipe: Recipe) -> list[torch.optim.Optimizer]:
    if recipe.optimizer == "adam":
        return [torch.optim.Adam(model.parameters(), weight_decay=recipe.weight_decay)]
    if recipe.optimizer == "sgd":
        return [torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=recipe.weight_decay)]
    kernels, others = ([p for p in model.parameters() if (p.ndim == 4) is wanted] for wanted in (True, False))
    return [Muon(kernels, weight_decay=recipe.weight_decay), torch.optim.Adam(others)]
