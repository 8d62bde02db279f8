"""A graph as a differentiable classifier."""

from collections.abc import Callable, Container, Sequence
from functools import partial

import onnx_ir as ir
import torch
from torch import Tensor, nn

from ...perturb import loss_gradient
from ...runtime.engines import Logits
from ...runtime.errors import describe
from ...runtime.paths import EulerPath
from ...runtime.schema import InputShape
from ..files import from_bytes
from ..memory import reuse_freed_memory
from . import grid
from .arithmetic import exact_arithmetic
from .program import Adjust, Program, UnsupportedError
from .relax import Saturation, crossing, find_saturation, leaking
from .weights import Weights

_BATCH_PIXELS = 128 * 32 * 32


def twin_batch(shape: InputShape) -> int:
    """Size a twin's batch. It keeps every activation for the backward pass, so larger images get a smaller one."""
    return max(4, min(128, _BATCH_PIXELS // (shape.height * shape.width)))


class Twin(nn.Module):
    """A differentiable copy of a graph. It proposes attacks, and never decides whether they worked."""

    def __init__(
        self,
        model: bytes | ir.Model,
        name: str = "the graph",
        *,
        feed: Callable[[Tensor], Tensor] = lambda images: images,
        batch: int | None = None,
        alone: bool = False,
        threshold: float | None = None,
        trainable: bool = False,
        device: str | None = None,
    ) -> None:
        """Copy a graph. `feed` turns images into the graph's input, and `batch` is its fixed batch size.

        `alone` gives each image a batch of its own, as its engine does. `threshold` is the output above which a label
        is on. `trainable` makes parameters of its weights and scales. It runs on `device`, or on CUDA if there is one.
        """
        super().__init__()
        reuse_freed_memory()
        model = from_bytes(model) if isinstance(model, bytes) else model
        self._threshold, self._shift = threshold, 0.0
        self._name, self._feed, self._batch, self._alone = name, feed, batch, alone
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._input, self.weights = str(model.graph.inputs[0].name), Weights(model, self.device) if trainable else None
        self._program = Program(model, name, self.device, self.weights.names if self.weights else ())
        self.rounds = self._program.rounds
        """Whether it rounds anything that follows from the pixels."""
        self.has_grid = self._program.has_grid
        """Whether its scores rest on values that were rounded to whole steps."""

    def forward(self, images: Tensor, path: EulerPath | None = None, *, relaxed: bool = False) -> Tensor:
        """Compute class scores from before any final softmax. `relaxed` lets flat parts of the graph leak gradient."""
        return self._scores(images, path, leaking if relaxed else None)

    def unrounded(self, images: Tensor, path: EulerPath | None = None) -> Tensor:
        """Compute the scores of the float form: the same graph and weights, with no activation rounded."""
        return self._scores(images, path, grid.unrounded)

    def rippled(self, images: Tensor, path: EulerPath | None = None, *, depth: float, sharpness: float) -> Tensor:
        """Compute the scores, with a gradient that favours the values that are about to round the other way."""
        return self._scores(images, path, partial(grid.rippled, depth, sharpness))

    def logits(self, images: Tensor, path: EulerPath | None = None) -> Tensor:
        """Compute the graph's own output."""
        return self._run(images, path, self._program.output, None)

    def traced(self, images: Tensor, path: EulerPath | None, names: Container[str]) -> tuple[Tensor, dict[str, Tensor]]:
        """Run one batch of the graph's own size, and give its output and the tensors of these names."""
        tensors = {self._input: images}

        def keep(node: ir.Node, inputs: object, results: Sequence[Tensor]) -> Tensor:
            tensors.update(
                (v.name, x) for v, x in zip(node.outputs, results, strict=False) if v.name and v.name in names
            )
            return results[0]

        return self._program.run(self._inputs(images, path), self._program.output, keep), tensors

    @torch.no_grad()
    def output(self, images: Tensor, path: EulerPath | None = None) -> Logits:
        """Compute what the engine should give."""
        return self.logits(images, path).cpu().numpy()

    def written_back(self) -> ir.Model:
        """Copy the graph of a trainable twin, with the weights and scales as they are now."""
        assert self.weights is not None
        return self.weights.written_back()

    @exact_arithmetic()
    def check_gradients(self, images: Tensor, path: EulerPath | None = None) -> Saturation:
        """Take a gradient, to raise any `UnsupportedError` that shows only then, and find where the output saturates.

        From then on, the scores of a model with a `threshold` cross zero where its output crosses that.
        """
        images = images.to(self.device)
        try:
            _, (logits,) = loss_gradient(partial(self, path=path), images, torch.sum)
        except RuntimeError as error:
            raise UnsupportedError(f"cannot take gradients through {self._name}: {describe(error)}") from error
        with torch.no_grad():
            group = images[:1].expand(self._batch or 1, -1, -1, -1)
            scores, finish = self._program.tail(self._inputs(group, path))
            if (threshold := self._threshold) is not None:
                self._shift = crossing(lambda level: finish(torch.full_like(scores, level)).max().item() > threshold)
            return find_saturation(scores, lambda shifted: finish(shifted + self._shift), logits.shape[1])

    def _scores(self, images: Tensor, path: EulerPath | None, adjust: Adjust | None) -> Tensor:
        scores = self._run(images, path, self._program.scores, adjust)
        return scores - self._shift if self._shift else scores

    def _run(self, images: Tensor, path: EulerPath | None, wanted: ir.Value, adjust: Adjust | None) -> Tensor:
        def run(group: Tensor) -> Tensor:
            return self._program.run(self._inputs(group, path), wanted, adjust).reshape(len(group), -1)

        with exact_arithmetic():
            if self._alone:
                return torch.vmap(run)(images[:, None].expand(-1, self._batch or 1, -1, -1, -1))[:, 0]
            if self._batch is None:
                return run(images)
            rows = torch.arange(len(images) + -len(images) % self._batch) % len(images)
            return torch.vmap(run)(images[rows.view(-1, self._batch)]).flatten(0, 1)[: len(images)]

    def _inputs(self, images: Tensor, path: EulerPath | None) -> dict[str, Tensor]:
        given = {self._input: self._feed(images), **(self.weights() if self.weights else {})}
        return given if path is None else given | {"path": torch.from_numpy(path)}
