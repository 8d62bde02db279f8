"""A graph as a differentiable classifier."""

from functools import partial

import onnx
import torch
from torch import Tensor

from ...perturb.losses import loss_gradient
from ...runtime.engines import Logits
from ...runtime.errors import InputError, describe
from ...runtime.manifest import EulerPath
from . import grid
from .interpreter import Adjust, Program, UnsupportedError
from .relax import find_rails, leaking


class Twin:
    """A differentiable copy of a graph. It proposes attacks, and never decides whether they worked."""

    def __init__(
        self,
        model: bytes | onnx.ModelProto,
        name: str = "the graph",
        *,
        output: str = "logits",
        batch: int | None = None,
        alone: bool = False,
        device: str | None = None,
    ) -> None:
        """`batch` is the graph's fixed batch size. `alone` gives each image a batch of its own, as its engine does.

        It runs on CUDA when there is one, unless `device` says otherwise.
        """
        self._name, self._batch, self._alone = name, batch, alone
        model = onnx.load_model_from_string(model) if isinstance(model, bytes) else model
        if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in model.graph.initializer):
            raise InputError(f"{name} keeps its weights in another file, which its hash does not cover")
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._program = Program(model, output, name, self.device)
        self.rounds = self._program.rounds
        """Whether it rounds anything that follows from the pixels."""
        self.has_grid = self._program.has_grid
        """Whether its scores rest on values that were rounded to whole steps."""
        self.rails: tuple[float | None, float | None] = None, None
        """The scores past which its output saturates, once `try_out` has found them."""

    def try_out(self, images: Tensor, path: EulerPath | None = None) -> None:
        """Raises `UnsupportedError` for a form of an operator that shows only when it is run."""
        images = images.to(self.device)
        try:
            _, (logits,) = loss_gradient(partial(self, path=path), images, torch.sum)
        except RuntimeError as error:
            raise UnsupportedError(f"cannot take gradients through {self._name}: {describe(error)}") from error
        with torch.no_grad():
            group = images[:1].expand(self._batch or 1, -1, -1, -1)
            self.rails = find_rails(*self._program.tail(self._inputs(group, path)), logits.shape[1])

    def __call__(self, images: Tensor, path: EulerPath | None = None, *, relaxed: bool = False) -> Tensor:
        """Class scores from before any final softmax. `relaxed` lets flat parts of the graph leak gradient."""
        return self._exactly(images, path, self._program.scores, leaking if relaxed else None)

    def unrounded(self, images: Tensor, path: EulerPath | None = None) -> Tensor:
        """The scores of its float form: the same graph and weights, with no activation rounded."""
        return self._exactly(images, path, self._program.scores, grid.unrounded)

    def rippled(self, images: Tensor, path: EulerPath | None = None, *, depth: float, sharpness: float) -> Tensor:
        """The same scores, with a gradient that favours the values that are about to round the other way."""
        return self._exactly(images, path, self._program.scores, partial(grid.rippled, depth, sharpness))

    @torch.no_grad()
    def output(self, images: Tensor, path: EulerPath | None = None) -> Logits:
        """What the engine should give."""
        return self._exactly(images, path, self._program.output, None).cpu().numpy()

    def _exactly(self, images: Tensor, path: EulerPath | None, wanted: str, adjust: Adjust | None) -> Tensor:
        # TF32 would put the twin further from its engine than the check between them allows.
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            return self._run(images, path, wanted, adjust)

    def _run(self, images: Tensor, path: EulerPath | None, wanted: str, adjust: Adjust | None) -> Tensor:
        def run(group: Tensor) -> Tensor:
            return self._program.run(self._inputs(group, path), wanted, adjust).reshape(len(group), -1)

        if self._alone:
            return torch.vmap(run)(images[:, None].expand(-1, self._batch or 1, -1, -1, -1))[:, 0]
        if self._batch is None:
            return run(images)
        rows = torch.arange(len(images) + -len(images) % self._batch) % len(images)
        return torch.vmap(run)(images[rows.view(-1, self._batch)]).flatten(0, 1)[: len(images)]

    def _inputs(self, images: Tensor, path: EulerPath | None) -> dict[str, Tensor]:
        return {"images": images} | ({} if path is None else {"path": torch.from_numpy(path)})
