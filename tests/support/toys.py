"""Hand-built graphs whose true robustness is known, and a way to audit them.

In the data, the first pixel is a strong sign of the class (0.5 +- 0.2 to 0.3) and the second a faint one
(0.5 +- 0.02). At eps 0.1, a model that reads the first is fully robust, and one that reads the second not at all.
"""

import numpy as np
from sketch import Sketch

from edgeproof.audit.checks import Results
from edgeproof.audit.checks.adversarial import AttackRows
from edgeproof.audit.checks.check import Rows
from edgeproof.audit.models.lineup import Lineup
from edgeproof.audit.models.model import ModelUnderTest
from edgeproof.audit.options import check_options
from edgeproof.audit.run import Audit
from edgeproof.datasets import Classes, Dataset, Split
from edgeproof.graph import Twin
from edgeproof.runtime import InputShape
from edgeproof.runtime.engines import CpuEngine
from edgeproof.runtime.paths import Paths

SHAPE = InputShape(channels=1, height=2, width=3)
STRONG, FAINT = 0, 1


def make_data(count=3000):
    rng, labels = np.random.default_rng(0), np.arange(count) % 2
    pixels = rng.random((count, 6))
    pixels[:, STRONG] = 0.5 + (2 * labels - 1) * rng.uniform(0.2, 0.3, count)
    pixels[:, FAINT] = 0.5 + (2 * labels - 1) * 0.02
    return Split(np.rint(255 * pixels).astype(np.uint8).reshape(count, *SHAPE.hwc), labels)


def reader(pixel, *, rounded=False, signs=None):
    graph = Sketch(SHAPE, 2, path_steps=1 if signs else 0)
    x = graph.add("Flatten", graph.images)
    if rounded:
        grid = np.float32(1 / 255), np.uint8(0)
        x = graph.add("DequantizeLinear", graph.add("QuantizeLinear", x, *grid), *grid)
    x = graph.add("Sub", x, np.float32(0.5))
    if signs:
        x = graph.add("Mul", x, graph.add("Gather", np.float32(signs), graph.path))
    graph.output = graph.add("MatMul", x, np.outer(np.eye(6)[pixel], [-10, 10]).astype(np.float32))
    return graph.content


class Tampered(Twin):
    """A twin whose input goes through `tamper` first."""

    def __init__(self, model, tamper):
        super().__init__(model)
        self.tamper = tamper

    def forward(self, images, path=None, *, relaxed=False):
        return super().forward(self.tamper(images), path, relaxed=relaxed)


def subject(model, *, twin=None, probabilities=None):
    paths = probabilities and Paths(steps=1, probabilities=probabilities, seed=0, masks=((0,),))
    return ModelUnderTest("model", "fp32", CpuEngine(model), twin or Twin(model), paths)


def results(robust, signs=()):
    """Those of a model that is right on every clean image of two classes."""
    labels, never = np.arange(len(robust)) % 2, np.zeros(len(robust), bool)
    flags = {"within_reach": never, "met_workaround": never, "found_by": never}
    attack = AttackRows(scores=robust, answers=labels, signs=dict(signs), **flags)
    return Results(labels, {"clean": Rows(scores=np.ones(len(robust)), answers=labels), "adversarial": attack})


def run(*subjects, data=None, eps=0.1, samples=400, checks=("clean", "adversarial"), cifar10_c=None, **options):
    data = make_data() if data is None else data
    classes = tuple(map(str, range(subjects[0].engine.classes)))
    shape = InputShape(**dict(zip(("height", "width", "channels"), data.items.shape[1:], strict=True)))
    options = check_options(eps=eps, samples=samples, checks=checks, **options)
    lineup, dataset = Lineup(list(subjects), shape, Classes(classes)), Dataset("toy", classes, data, None)
    return Audit(lineup, dataset, options, cifar10_c, remark=print).run()
