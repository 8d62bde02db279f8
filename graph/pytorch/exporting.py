"""A module as an ONNX file in memory, by PyTorch's own exporter."""

import copy
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor, nn

from ...datasets import Classes, Split
from ...runtime.engines import open_session
from ...runtime.errors import EdgeproofError, ExportError, InputError, describe
from ...runtime.images import Batch
from ...runtime.probes import logit_error, probe_images
from ...runtime.schema import MAX_SIDE, Activation, InputShape
from ..files import OnnxFile, check_size, from_bytes, to_bytes
from ..metadata import described
from ..preprocessing import Preprocessing

_OPSET = 20
"""The one that PyTorch writes best, and that TensorRT 10.3 still reads."""
_TOLERANCE = 1e-4
_OUTPUT = "logits"

Feed = Callable[[Tensor], Tensor]


class _Scores(nn.Module):
    """A module's class scores, out of whatever it returns."""

    def __init__(self, module: nn.Module, name: Path, output: str | None) -> None:
        super().__init__()
        self.module, self._name, self._output = module, name, output

    def forward(self, images: Tensor) -> Tensor:
        found = self.module(images)
        if isinstance(found, (tuple, list)):
            found = dict(zip(getattr(found, "_fields", map(str, range(len(found)))), found, strict=True))
        if not isinstance(found, Mapping):
            return found
        key = self._output or (next(iter(found)) if len(found) == 1 else _OUTPUT)
        if key not in found:
            raise InputError(f"{self._name} returns {', '.join(map(str, found))}: name the class scores with output=")
        return found[key]


class Exported:
    """The ONNX file of a copy of a module, in FP32 and in evaluation mode. The caller's module is left as it was."""

    def __init__(
        self,
        module: nn.Module,
        name: Path,
        shape: InputShape,
        given: Preprocessing,
        classes: Classes | None = None,
        activation: Activation | None = None,
    ) -> None:
        check_size(name, 4 * sum(tensor.numel() for tensor in module.state_dict().values() if torch.is_tensor(tensor)))
        self._scores, images = _prepared(module, name, given), _probes(shape, given)
        with _blaming(name, f"does not take images of shape {tuple(images.shape)}"), torch.no_grad():
            if not torch.is_tensor(found := self._scores(images)):
                raise InputError(f"{name} returns a {type(found).__name__}, and not a tensor of class scores")
            if not found.isfinite().all():
                raise InputError(f"{name} gives NaN or infinite scores")
        with _blaming(name, "cannot be exported by PyTorch"):
            model = _exported(self._scores, images, given.get("output") or _OUTPUT)
            content = to_bytes(described(model, classes, shape, activation))
            del model
            self.file = OnnxFile(name, content, from_bytes(content))
            # Not the very images that it was traced with, which an answer that was baked in would match.
            error = self.error(images.numpy(), lambda traced: 1 - traced)
        if not error <= _TOLERANCE:
            raise ExportError(f"PyTorch's export of {name} differs from the module by {error:.2g} of its largest score")

    @torch.no_grad()
    def error(self, images: Batch, feed: Feed) -> float:
        (wanted,) = (session := open_session(self.file.content)).get_inputs()
        size = wanted.shape[0] if isinstance(wanted.shape[0], int) else len(images)
        fed = feed(torch.from_numpy(images)[torch.arange(size) % len(images)]).contiguous()
        return logit_error(session.run(None, {wanted.name: fed.numpy()})[0], self._scores(fed).numpy())


def module_shape(module: nn.Module, given: Preprocessing, data: Split | None) -> InputShape:
    """Find a module's input. Its channels are the first that run: its first layer's, the data's, three or one."""
    name, native = Path(type(module).__name__), data.common_shape() if data else None
    side = given.get("crop") or given.get("resize")
    height, width = (side, side) if side else native[:2] if native else (0, 0)
    if not 0 < max(height, width) <= MAX_SIDE:
        raise InputError(f"give the size of the images that {name} was trained on with crop=, up to {MAX_SIDE}")
    first = next((layer.in_channels for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    counts = dict.fromkeys(count for count in (first, native and native[2], 3, 1) if count in (1, 3))
    shapes = [InputShape(channels=1 if count == 1 else 3, height=height, width=width) for count in counts]
    scores = _prepared(module, name, given)

    def runs(shape: InputShape) -> bool:
        try:
            with torch.no_grad():
                scores(_probes(shape, given))
        except Exception:  # A module may raise anything. If it never runs, the export says why.
            return False
        return True

    return next(filter(runs, shapes), shapes[0])


def _prepared(module: nn.Module, name: Path, given: Preprocessing) -> nn.Module:
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError(f"{name} is TorchScript, which PyTorch no longer exports: give its original module")
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        module = module.module
    with _blaming(name, "cannot be copied"):
        return _Scores(copy.deepcopy(module), name, given.get("output")).to("cpu").float().eval()


def _probes(shape: InputShape, given: Preprocessing) -> Tensor:
    images = torch.from_numpy(probe_images(shape))
    return images.permute(0, 2, 3, 1).contiguous() if given.get("layout") == "nhwc" else images


def _exported(module: nn.Module, images: Tensor, output: str) -> ir.Model:
    any_batch = ({0: torch.export.Dim.AUTO},)  # type: ignore[attr-defined]
    program = torch.onnx.export(
        module,
        (images,),
        dynamo=True,
        opset_version=_OPSET,
        dynamic_shapes=any_batch,
        output_names=[output],
        verbose=False,
    )
    assert program is not None
    return common.ClearMetadataAndDocStringPass()(program.model).model  # It holds stack traces, with the user's paths.


@contextmanager
def _blaming(name: Path, problem: str) -> Iterator[None]:
    """One line for what a module or the exporter raises, in place of the pages that PyTorch prints."""
    silenced = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    except EdgeproofError:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        raise InputError(f"{name} {problem}: {describe(cause)}") from error
    finally:
        logging.disable(silenced)
