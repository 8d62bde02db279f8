"""What every source tells of its model."""

from abc import ABC, abstractmethod
from collections.abc import Hashable

import onnx_ir as ir

from ...compress import Samples
from ...datasets import Classes, Dataset, Fingerprints
from ...graph import ModelFile, as_branches, described, to_bytes
from ...runtime.engines import Engine
from ...runtime.images import Batch
from ...runtime.paths import Paths
from ...runtime.schema import Activation, DataUse, InputShape
from ..variants import VariantPlan


class Source(ABC):
    name: str
    sha256: str
    shape: InputShape
    classes: tuple[str, ...]
    fingerprints: Fingerprints
    class_ids: tuple[str, ...] = ()
    activation: Activation = "softmax"
    batch: int | None = None
    steps: int | None = None
    """The Euler steps that an ODE model was trained with."""
    paths: Paths | None = None
    training: DataUse | None = None
    adversarial_eps: float | None = None
    notes: tuple[str, ...] = ()

    @abstractmethod
    def graph(self, plan: VariantPlan) -> ir.Model:
        """Build the model in FP32, with the plan's steps and in the form that suits its target."""

    @abstractmethod
    def error(self, plan: VariantPlan, engine: Engine, images: Batch) -> float:
        """Measure how far an FP32 graph's answers are from the original's."""

    def file(self, plan: VariantPlan, graph: ir.Model) -> ModelFile:
        """Make a graph into the file that a bundle would hold, with its metadata."""
        meaning = self.shape, (classes := Classes(self.classes, self.class_ids)), self.activation
        content = to_bytes(described(as_branches(graph), classes, self.shape, self.activation))
        use = {"target": plan.target and plan.target.name, "batch": self.batch, "paths": self.path_input(plan)}
        return ModelFile(plan.name, content, plan.precision, *meaning, **use)

    def samples(self, plan: VariantPlan, images: Batch) -> Samples:
        return Samples(images, self.path_input(plan), self.activation)

    def path_input(self, plan: VariantPlan) -> Paths | None:
        """Give the paths that the plan's graph draws from, if it takes one."""
        return None

    def check_feeding(self, dataset: Dataset) -> None:  # noqa: B027
        """Raise if the data's labels show that a third-party model is fed or read wrongly."""

    def release_original(self) -> None:  # noqa: B027
        """Free what only `error` and `check_feeding` need, which for a large model is several copies of it."""

    def form(self, plan: VariantPlan) -> Hashable:
        """Give a key that is equal for plans that have the same `graph`."""
        gathers = self.path_input(plan) and plan.target and plan.target.gathers_weights
        return plan.steps, plan.is_reference, plan.target is None, bool(gathers)

    def split(self, dataset: Dataset) -> Dataset:
        """Split the data as training did, so that its held-out images stay unseen."""
        return dataset.with_test_split((self.training and self.training.split_seed) or 0)
