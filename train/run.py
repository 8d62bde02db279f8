"""From a data set to a checkpoint."""

import hashlib
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from typing_extensions import Unpack

from ..datasets import Dataset, Fingerprints, Split, load_dataset
from ..runtime.errors import InputError, describe
from ..runtime.progress import Progress, Remark, silent
from .arithmetic import Arithmetic, fastest
from .checkpoint import Checkpoint, CheckpointInfo, check_destination, save_checkpoint
from .data import Images, input_shape
from .evaluate import evaluate
from .loop import Loop
from .metrics import write_log, write_plot
from .models import build_model
from .options import TrainOptions, configure, gather, recipe_for
from .presets import find_preset
from .state import Epoch, Position, Snapshot, load_snapshot, save_snapshot
from .team import Team, assemble

SAVE_SECONDS = 20
"""The most work that a kill loses."""
_MOST_VALIDATION = 1000
_LEAST_VALIDATION = 50
"""Fewer would pick an epoch by chance."""


@dataclass(frozen=True)
class TrainResult:
    checkpoint: Path
    log: Path
    plot: Path
    info: CheckpointInfo
    parameters: int
    device: str
    rank: int
    processes: int
    arithmetic: Arithmetic
    seconds: float
    history: tuple[Epoch, ...]
    best_epoch: int
    test_images: int
    test_accuracy: float | None
    """None when the data was too small to hold any image out."""


def train(
    model: str | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    force: bool = False,
    progress: Progress = silent,
    remark: Remark = lambda line: None,
    **given: Unpack[TrainOptions],
) -> TrainResult:
    """Train a model and write its checkpoint. `config` is a TOML file of options. A run that was stopped resumes."""
    model, options = gather(model, None if config is None else Path(config), given)
    preset, out = find_preset(model, options.get("preset", "small")), Path(options.get("out", ""))
    architecture, seed = configure(preset, options), options.get("seed", 0)
    check_destination(out, force=force)
    # Training seeds torch's global generator, which the caller gets back unchanged.
    with assemble(options.get("device")) as team, torch.random.fork_rng(range(torch.cuda.device_count())):
        if not team.leads:
            progress, remark = silent, lambda line: None
        dataset = load_dataset(options.get("data", ""), progress=progress).with_test_split(seed)
        splits = _splits(dataset, options.get("validation"), seed)
        try:
            shape = input_shape(dataset.train, options.get("size"))
        except ValidationError as error:
            raise InputError(describe(error)) from error
        info = CheckpointInfo(
            model=architecture,
            input=shape,
            classes=dataset.classes,
            training=dataset.use(len(splits[0])),
            validation_images=len(splits[1]),
            recipe=recipe_for(preset, options, len(splits[0])),
            seed=seed,
        )
        torch.manual_seed(seed)
        network = build_model(architecture, shape, len(info.classes)).to(team.device)
        # All are decoded now, so that a broken test image cannot cost a finished run.
        data, validation, test = (Images.decode(split, shape, team.device, out, progress) for split in splits)
        network.normalize.fit(data.batch(torch.randperm(len(data))[: max(16, 2**20 // math.prod(shape.hwc))])[0])
        loop, files = Loop(network, info.recipe, len(info.classes), data, validation, seed, team), _Files(out)

        run = _identity(info, options, team, data, validation)
        resumed = team.from_leader(lambda: load_snapshot(files.snapshot, run, force=force))
        batch, _ = data.batch(team.share(torch.arange(min(len(data), info.recipe.batch_size))))
        wishes = {"precision": options.get("precision"), "channels_last": options.get("channels_last")}
        position = (
            resumed[0]
            if resumed
            else Position(arithmetic=team.from_leader(lambda: fastest(network, batch, steps=loop.total, **wishes)))
        )
        position.arithmetic.arrange(network)
        if resumed:
            loop.restore(resumed[1])
            remark(f"Resuming at step {position.step:,} of {loop.total:,}, from {files.snapshot}")
        _follow(loop, position, run, files if team.leads else None, progress)

        network.load_state_dict(loop.best)
        network.eval()
        if team.leads:
            fingerprints = Fingerprints()
            for seen in (data, validation):
                fingerprints.add(seen.pixels)
            files.write_metrics(position)
            save_checkpoint(Checkpoint(info, network, fingerprints), out, force=force)
            files.snapshot.unlink(missing_ok=True)
        torch.manual_seed(seed)
        test_accuracy = team.from_leader(lambda: evaluate(network, test).accuracy if len(test) else None)

    return TrainResult(
        checkpoint=out,
        log=files.log,
        plot=files.plot,
        info=info,
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        device=str(team.device),
        rank=team.rank,
        processes=team.size,
        arithmetic=position.arithmetic,
        seconds=position.seconds,
        history=tuple(position.history),
        best_epoch=position.best_epoch,
        test_images=len(test),
        test_accuracy=test_accuracy,
    )


class _Files:
    """Those that stand beside the checkpoint."""

    def __init__(self, out: Path) -> None:
        stem = out.name.removesuffix(".safetensors")
        self.snapshot, self.log, self.plot = (
            out.with_name(f"{stem}.{end}") for end in ("unfinished", "metrics.csv", "metrics.png")
        )

    def write_metrics(self, position: Position) -> None:
        if position.history:
            write_log(self.log, position.history)
            write_plot(self.plot, position.history, position.best_epoch)


def _splits(dataset: Dataset, validation: int | None, seed: int) -> tuple[Split, Split, Split]:
    """For training, for picking the epoch, and for the last word."""
    count = len(dataset.train)
    if len(np.unique(dataset.train.labels)) < 2:
        raise InputError(f"{dataset.name} has training images of only one class, and a classifier needs two")
    if validation is None:
        validation = min(_MOST_VALIDATION, count // 10) if count // 10 >= _LEAST_VALIDATION else 0
    if validation > count // 2:
        raise InputError(f"validation may take up to half of the {count:,} training images, not {validation:,}")
    return *dataset.train.divided(validation / count, seed), dataset.test or dataset.train[:0]


def _identity(info: CheckpointInfo, options: TrainOptions, team: Team, *data: Images) -> dict[str, Any]:
    digest, described = hashlib.sha256(), info.model_dump(mode="json", exclude={"training"})
    for part in data:
        for image in part.pixels:
            digest.update(image.tobytes())
        digest.update(part.labels.numpy().tobytes())
    wishes = {key: options.get(key) for key in ("precision", "channels_last")}
    return described.pop("recipe") | described | wishes | {"data": digest.hexdigest(), "process_count": team.size}


def _follow(loop: Loop, position: Position, run: dict[str, Any], files: _Files | None, progress: Progress) -> None:
    """Run the loop to its end, showing its progress and saving it now and then."""
    saved, plotted, epochs = time.monotonic(), 0, loop.total // loop.batches
    try:
        for _ in loop.run(position):
            within = position.step % loop.batches
            loss = position.loss_sum / within if within else position.history[-1].loss
            detail = f"epoch {math.ceil(position.step / loop.batches)}/{epochs}, loss {loss:.3f}"
            progress("training", position.step, loop.total, detail)
            if files and time.monotonic() - saved >= SAVE_SECONDS:
                save_snapshot(files.snapshot, Snapshot(run=run, position=position), loop.tensors())
                if plotted != (plotted := len(position.history)):
                    files.write_metrics(position)
                saved = time.monotonic()
    except FloatingPointError as error:
        raise InputError(
            f"{error} became NaN or infinite in epoch {len(position.history) + 1}, at step {position.step + 1:,}: "
            f"lower --learning-rate{' or give --precision fp32' * (position.arithmetic.precision != 'fp32')}"
        ) from error
