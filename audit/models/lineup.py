"""The models that an audit compares, and what is known of their data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ...datasets import Dataset, Fingerprints, model_classes
from ...graph import (
    FileEngine,
    GivenModel,
    Original,
    Preprocessing,
    Twin,
    UnsupportedError,
    as_classifier,
    as_path,
    read_original,
    recorded_classes,
    recorded_shape,
)
from ...runtime import Bundle, InputError, InputShape
from ...runtime.bundle import AUDITS_FOLDER, sha256
from ...runtime.engines import BACKENDS, Backend
from ...runtime.manifest import FP32, REFERENCE
from ...runtime.words import first_few, printable
from ..result import NotAudited
from .model import ModelUnderTest, originals
from .remote import RemoteEngine


@dataclass(frozen=True)
class Lineup:
    models: Sequence[ModelUnderTest]
    """The reference first."""
    shape: InputShape
    classes: Sequence[str]
    seen: Fingerprints = field(default_factory=Fingerprints)
    not_audited: tuple[NotAudited, ...] = ()
    third_party: bool = False
    """Whether the user described its preprocessing, and its training images are unknown."""
    input_step: float | None = None
    """For a model with integer input, the change of a pixel that moves it by one."""
    feeding: str = ""
    """Tells apart the ways in which the same files may be fed."""
    notes: tuple[str, ...] = ()
    trained_eps: float | None = None
    """The L-infinity eps of the model's adversarial training."""
    unaudited_fp32: ModelUnderTest | None = None
    """A bundle's `fp32` if it is not among the models, to time the variants against."""
    in_vain: bool = False
    """Whether every variant that differs from the reference needs another machine."""
    class_ids: tuple[str, ...] = ()
    name: str = ""
    """What a bundle was made from."""


def bundle_lineup(bundle: Bundle, variants: Sequence[str], backend: type[Backend], url: str | None = None) -> Lineup:
    """By default, every variant that this backend deploys. With `url`, the one that is served there."""
    manifest, judge, notes = bundle.manifest, backend, ()
    engines = {REFERENCE: bundle.open_engine(REFERENCE, backend)}
    if REFERENCE in variants:
        raise InputError(f"{REFERENCE} is what the variants are compared with: name another --variant")
    if url is None:
        names = variants or [name for name in bundle.deployed_by(backend) if name != REFERENCE]
        engines |= {name: bundle.open_engine(name, backend) for name in names}
    else:
        remote = RemoteEngine(url, bundle)
        if remote.variant != REFERENCE and bundle.paths_of(remote.variant):
            raise InputError(f"a server keeps the paths of {remote.variant} secret: run the audit on its machine")
        if remote.variant == REFERENCE or set(variants) - {remote.variant} or remote.runs_on.backend not in BACKENDS:
            raise InputError(f"{url} serves {remote.variant}: restart it with the --variant that is to be audited")
        bundle.check_probes(remote.variant, remote)
        engines[remote.variant], judge = remote, BACKENDS[remote.runs_on.backend]
        notes = (
            f"the verdict is bound to the server's engine: copy {AUDITS_FOLDER}/ from this bundle into the server's",
            f"{FP32} was not timed on that engine: `edgeproof bench` there shows whether {remote.variant} is faster",
        )

    models, deployed = [], bundle.deployed_by(judge)
    for name, engine in engines.items():
        variant, graph = bundle.variant(name), bundle.read_graph(name)
        retrained = variant.tuning is not None and variant.tuning.fine_tuned
        simulated = f"it is made for {variant.target}, and was only simulated on this backend"
        model = ModelUnderTest(
            *(name, variant.precision, engine, None, bundle.paths_of(name), variant.sha256, len(graph)),
            doubts=() if name in deployed else (simulated,),
            made_from_reference=not (manifest.paths or variant.steps or retrained),
        )
        models.append(_with_twin(model, partial(Twin, graph, name, batch=manifest.batch)))
    left_out = {
        name: "this audit was of another variant" if name in deployed else f"it needs the {variant.target} backend"
        for name, variant in manifest.variants.items()
        if name not in engines
    } | dict.fromkeys(manifest.unknown_variants, "it needs a newer edgeproof")
    not_audited = tuple(NotAudited(name=name, reason=reason) for name, reason in left_out.items())
    if in_vain := bool(not_audited and not variants and len(set(originals(models).values())) == 1):
        doubt = (
            f"it is the reference, byte for byte, and what differs from that ({first_few(list(left_out))}) does not "
            f"run here: audit the bundle on its device, or export a variant for this machine"
        )
        models[1:] = [model.doubted(doubt) for model in models[1:]]
    seen, third_party, fp32 = Fingerprints(bundle.read_fingerprints()), manifest.provenance.training is None, None
    if FP32 not in engines and url is None:
        fp32 = ModelUnderTest(FP32, "fp32", bundle.open_engine(FP32, backend), None, bundle.paths_of(FP32))
    return Lineup(
        models,
        manifest.input,
        manifest.classes,
        seen,
        not_audited,
        third_party,
        notes=notes,
        trained_eps=manifest.provenance.adversarial_eps,
        unaudited_fp32=fp32,
        in_vain=in_vain,
        class_ids=manifest.class_ids,
        name=printable(f"{manifest.provenance.model}, in {bundle.folder.resolve().name}/"),
    )


def file_lineup(
    sources: Sequence[GivenModel], given: Preprocessing, dataset: Dataset, backend: type[Backend]
) -> Lineup:
    """`sources` has the reference first."""
    paths, opened = list(map(as_path, sources)), [read_original(each, given, dataset.train) for each in sources]
    models, interfaces, notes, own_classes = [], [], [], []
    for path, name, original in zip(paths, _distinct_names(paths, opened), opened, strict=True):
        # Another tool's export of a published model is fed as that is. Our own files say how they are fed.
        file, described = original.file, original.given
        if not recorded_shape(file.model) and (shape := recorded_shape(opened[0].file.model)):
            described = opened[0].given | ({"crop": shape.height} if shape.height == shape.width else {})
        classifier, interface = as_classifier(file, described, dataset.train)
        notes += original.notes
        interfaces.append(interface)
        engine = FileEngine(classifier, interface, backend)
        own_classes.append(model_classes(engine.classes, None, recorded_classes(classifier.model), None))
        model = ModelUnderTest(name, file.precision, engine, None, None, sha256(file.content), len(file.content))
        models.append(_with_twin(replace(model, made_from_reference=True), engine.twin))
        if engine.fault:
            notes.append(f"{engine.fault}, and such an answer counts as wrong")
        if engine.alone:
            notes.append(f"{name} was judged one image at a time, since its answers depend on their batch mates")
        if (interface.shape.chw, engine.classes) != (interfaces[0].shape.chw, models[0].engine.classes):
            raise InputError(
                f"{path} maps {interface.shape.chw} to {engine.classes} classes, and its reference "
                f"{interfaces[0].shape.chw} to {models[0].engine.classes}: they cannot be compared"
            )
        if recorded_shape(file.model) and interface.shape != interfaces[0].shape:
            raise InputError(f"{path} says that its images are scaled in another way than its reference's")
    own, *others = [each for each in own_classes if each.named] or [None]
    if "classes" not in given and own and any(each and each.names != own.names for each in others):
        raise InputError(f"{paths[1]} names other classes than its reference: if they are the same, give --classes")
    classes = model_classes(models[0].engine.classes, given.get("classes"), own, dataset)
    if "classes" not in given and not own and not dataset.numbered and classes.names == dataset.classes:
        notes.append("the model's classes were taken to be the folders in alphabetical order; --classes sets another")
    return Lineup(
        models,
        interfaces[0].shape,
        classes.names,
        class_ids=classes.ids,
        third_party=True,
        input_step=max((float(i.step.max()) for i in interfaces if i.dtype.kind != "f"), default=None),
        feeding=repr(interfaces),
        notes=tuple(dict.fromkeys(notes)),
    )


def _distinct_names(paths: Sequence[Path], opened: Sequence[Original]) -> list[str]:
    for names in ([each.name for each in opened], list(map(str, paths))):
        if len(set(names)) == len(paths):
            return list(map(printable, names))
    return [printable(f"{paths[0].name} (reference)"), printable(paths[1].name)]


def _with_twin(model: ModelUnderTest, make: Callable[[], Twin]) -> ModelUnderTest:
    try:
        return replace(model, twin=make())
    except UnsupportedError as error:
        return model.lacking_twin(error)
