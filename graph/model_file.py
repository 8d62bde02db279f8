"""The one record of a model file, which bundles, loose files and the candidates of a search all make."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..datasets import Classes, Split, model_classes
from ..runtime.bundle import Bundle, sha256
from ..runtime.engines import Backend, Engine, Logits
from ..runtime.errors import EdgeproofError, ExportError, InputError, describe
from ..runtime.paths import Paths
from ..runtime.probes import logit_error, probe_images
from ..runtime.schema import Activation, InputShape, Precision
from .engine import FileEngine, open_file
from .files import OnnxFile
from .interface import Interface
from .metadata import recorded_activation, recorded_classes
from .original import Original
from .passes.normalise import normalise
from .scores import sigmoid_threshold, with_two_scores, without_maps
from .twin import Twin, UnsupportedError


@dataclass(frozen=True, eq=False)
class ModelFile:
    """A file as it is used: its bytes, how images are prepared for it, and what its outputs mean."""

    name: str
    content: bytes
    precision: Precision
    shape: InputShape
    classes: Classes
    activation: Activation = "softmax"
    threshold: float = 0
    """With a sigmoid, the output above which a label is on: 0 for a logit, and one half for a probability."""
    target: str | None = None
    batch: int | None = None
    paths: Paths | None = None
    """Set if it takes a path."""
    interface: Interface | None = None
    """How it is fed, unless it has a bundle's input and output."""
    format: str = "onnx"
    onnx: OnnxFile | None = None
    """The same model as an ONNX classifier, where `content` is not one with a bundle's input and output."""
    fault: str | None = None
    """Set if its scores are not finite. That is not raised, since an audit's answer to such a candidate is a FAIL."""

    @classmethod
    def in_bundle(cls, bundle: Bundle, name: str) -> "ModelFile":
        manifest, variant = bundle.manifest, bundle.variant(name)
        meaning = manifest.input, Classes(manifest.classes, manifest.class_ids), manifest.activation
        use = {"target": variant.target, "batch": manifest.batch, "paths": bundle.paths_of(name)}
        return cls(name, bundle.read_graph(name), variant.precision, *meaning, **use)

    @classmethod
    def third_party(cls, original: Original, data: Split | None) -> "ModelFile":
        """Work out how a file takes images and gives its scores. `data` gives their size where nothing else does."""
        onnx = without_maps(original.file)
        interface = Interface.of(onnx, original.given, data)
        if (engine := FileEngine(onnx, interface)).classes == 1:
            engine = FileEngine(onnx := with_two_scores(onnx, interface.output), interface)
        scores = np.concatenate([engine.run(image[None]) for image in probe_images(interface.shape)])
        broken, threshold = (~np.isfinite(scores)).any(axis=1).sum(), sigmoid_threshold(onnx, interface.output, scores)
        dynamic = any(node.op_type.startswith("DynamicQuantize") for node in onnx.model.graph)
        return cls(
            *(original.name, original.file.content, onnx.precision, interface.shape),
            model_classes(engine.classes, None, recorded_classes(onnx.model), None),
            activation="sigmoid" if threshold is not None else recorded_activation(onnx.model),
            threshold=threshold or 0,
            batch=interface.batch,
            interface=replace(interface, alone=dynamic or _depends_on_batch(engine, interface, scores)),
            onnx=onnx,
            fault=f"{onnx.path} gives NaN or infinite scores for {broken} of the probe images" if broken else None,
        )

    @cached_property
    def sha256(self) -> str:
        return sha256(self.content)

    @property
    def identity(self) -> str:
        """A digest of all that decides its answers on an engine. The same bytes, fed otherwise, are another model."""
        used = self.sha256, self.format, self.shape, self.interface, self.activation, self.threshold, self.paths
        return sha256(repr(used).encode())

    def open(self, backend: type[Backend]) -> Engine:
        """Load it on a backend, which computes it as it is written if it was made for another."""
        if self.format not in backend.formats:
            raise InputError(f"{self.name} is a {self.format} file, which the {backend.name} backend does not read")
        if self.interface and self.onnx:
            return open_file(self.onnx, self.interface, backend, len(self.classes.names))
        if (simulated := not backend.deploys(self.target, self.precision)) and not backend.simulates:
            raise InputError(f"{self.name} is made for {self.target}, and cannot run on {backend.name}")
        try:
            return backend(self.content, simulated=simulated)
        except EdgeproofError:
            raise
        except Exception as cause:  # The engines' errors share no base class of their own.
            raise ExportError(f"the {backend.name} backend cannot run {self.name}: {describe(cause)}") from cause

    def twin(self) -> Twin:
        """Build its differentiable copy, which takes images in [0, 1] and feeds them as its engine does."""
        graph, interface = self.onnx.model if self.onnx else self.content, self.interface
        threshold = self.threshold if self.activation == "sigmoid" else None
        if interface is None or isinstance(graph, bytes):
            return Twin(graph, self.name, batch=self.batch, threshold=threshold)
        try:
            graph = normalise(graph, interface)
        except Exception as error:  # The libraries' errors share no base class of their own.
            raise UnsupportedError(f"cannot take gradients through {self.name}: {describe(error)}") from error
        return Twin(graph, self.name, feed=interface.feed, batch=self.batch, alone=interface.alone, threshold=threshold)


def _depends_on_batch(engine: Engine, interface: Interface, singly: Logits) -> bool:
    try:
        # A score that is NaN both alone and in a batch does not depend on the batch.
        together, alone = (np.where(np.isfinite(x), x, 0) for x in (engine.run(probe_images(interface.shape)), singly))
        return logit_error(together, alone) > 0.002
    except Exception:  # It declares any batch size, and has one baked in.
        return True
