"""A training run, from a data set to a checkpoint."""

import hashlib
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from typing_extensions import Unpack

from ..runtime.progress import Progress, Remark, silent, unheard
from .arithmetic import Arithmetic, fastest
from .augment import suits_a_mirror
from .checkpoint import Checkpoint, CheckpointInfo, check_destination, save_checkpoint
from .data import DeviceImages, prepare
from .evaluate import evaluate
from .loop import Loop
from .metrics import write_log, write_plot
from .models import Model, build_model
from .options import TrainOptions, configure, gather, recipe_for
from .presets import Preset, find_preset
from .processes import ProcessGroup, assemble
from .state import Epoch, Position, Snapshot, load_snapshot, save_snapshot

SAVE_SECONDS = 20
"""The most work that a kill loses."""

_NOT_MIRRORED = "the images are not mirrored; if that would change no class, --augmentation crop-flip-rotate does it"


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
    notes: tuple[str, ...] = ()


def train(
    model: str | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    force: bool = False,
    progress: Progress = silent,
    remark: Remark = unheard,
    **given: Unpack[TrainOptions],
) -> TrainResult:
    """Train a model and write its checkpoint. `config` is a TOML file of options. A run that was stopped resumes."""
    model, options = gather(model, None if config is None else Path(config), given)
    preset, files = find_preset(model, options.get("preset", "small")), _Files(Path(options.get("out", "")), force)
    architecture, seed = configure(preset, options), options.get("seed", 0)
    recipe_for(preset, options, 1)  # A bad recipe is refused before any download.
    with assemble(options.get("device")) as group, _repeatable():
        if not group.leads:
            progress, remark = silent, unheard
        prepared = prepare(options, group, files.checkpoint, progress)
        notes = prepared.notes
        if _would_mirror_unasked(preset, options) and not suits_a_mirror(prepared.classes):
            options["augmentation"], notes = "crop-rotate", (*notes, _NOT_MIRRORED)
        for note in notes:
            remark(f"Note: {note}.")
        data, validation, test = prepared.train, prepared.validation, prepared.test
        info = CheckpointInfo(
            model=architecture,
            input=prepared.shape,
            classes=prepared.classes,
            training=prepared.use,
            validation_images=len(validation),
            recipe=recipe_for(preset, options, len(data)),
            seed=seed,
        )
        network = _untrained(info, data)
        loop = Loop(network, info.recipe, len(info.classes), data, validation, seed, group)

        wishes = {"precision": options.get("precision"), "channels_last": options.get("channels_last")}
        run = _identity(info, group, data, validation) | wishes
        if resumed := group.from_leader(lambda: load_snapshot(files.snapshot, run, force=force)):
            position, tensors = resumed
            position.arithmetic.arrange(network)
            loop.restore(tensors)
            remark(f"Resuming at step {position.step:,} of {loop.total:,}, from {files.snapshot}")
        else:
            batch, _ = data.batch(group.share(torch.arange(min(len(data), info.recipe.batch_size))))
            position = Position(
                arithmetic=group.from_leader(lambda: fastest(network, batch, steps=loop.total, **wishes))
            )
            position.arithmetic.arrange(network)
        _follow(loop, position, run, files if group.leads else None, progress)

        network.load_state_dict(loop.best)
        torch.manual_seed(seed)
        test_accuracy = group.from_leader(lambda: evaluate(network.eval(), test).accuracy if len(test) else None)
        group.from_leader(lambda: files.finish(Checkpoint(info, network, prepared.fingerprints()), position))

    return TrainResult(
        checkpoint=files.checkpoint,
        log=files.log,
        plot=files.plot,
        info=info,
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        device=str(group.device),
        rank=group.rank,
        processes=group.size,
        arithmetic=position.arithmetic,
        seconds=position.seconds,
        history=tuple(position.history),
        best_epoch=position.best_epoch,
        test_images=len(test),
        test_accuracy=test_accuracy,
        notes=notes,
    )


def _would_mirror_unasked(preset: Preset, options: TrainOptions) -> bool:
    return "augmentation" not in options and preset.recipe.augmentation == "crop-flip-rotate"


class _Files:
    """The checkpoint, and those that stand beside it."""

    def __init__(self, out: Path, force: bool) -> None:
        check_destination(out, force=force)
        self.checkpoint, self._force, stem = out, force, out.name.removesuffix(".safetensors")
        self.snapshot, self.log, self.plot = (
            out.with_name(f"{stem}.{end}") for end in ("unfinished", "metrics.csv", "metrics.png")
        )

    def write_metrics(self, position: Position) -> None:
        write_log(self.log, position.history)
        write_plot(self.plot, position.history, position.best_epoch)

    def finish(self, checkpoint: Checkpoint, position: Position) -> None:
        save_checkpoint(checkpoint, self.checkpoint, force=self._force)
        self.write_metrics(position)
        self.snapshot.unlink(missing_ok=True)


@contextmanager
def _repeatable() -> Iterator[None]:
    """Training seeds torch's global generator, which the caller gets back unchanged."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    with torch.random.fork_rng(gpus), torch.backends.cudnn.flags(enabled=True, deterministic=True):
        yield


def _untrained(info: CheckpointInfo, data: DeviceImages) -> Model:
    torch.manual_seed(info.seed)
    network = build_model(info.model, info.input, len(info.classes)).to(data.device)
    network.normalize.fit(data.batch(torch.randperm(len(data))[: max(16, 2**20 // math.prod(info.input.hwc))])[0])
    return network


def _identity(info: CheckpointInfo, group: ProcessGroup, *data: DeviceImages) -> dict[str, Any]:
    digest, described = hashlib.sha256(), info.model_dump(mode="json", exclude={"training"})
    for part in data:
        for image in part.pixels:
            digest.update(image.tobytes())
        digest.update(part.labels.numpy().tobytes())
    machines = {"device": group.device.type, "process_count": group.size}
    return described.pop("recipe") | described | machines | {"data": digest.hexdigest()}


def _follow(loop: Loop, position: Position, run: dict[str, Any], files: _Files | None, progress: Progress) -> None:
    """Run the loop to its end, showing its progress and saving it now and then."""
    saved, plotted, epochs = time.monotonic(), 0, loop.total // loop.batches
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
