"""The models that an audit compares, and what is known of their data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ...datasets import Classes, Dataset, Fingerprints, model_classes
from ...graph import GivenModel, ModelFile, Preprocessing, as_path, read_original, read_pair, recorded_shape
from ...runtime import Bundle, InputError, InputShape, RequirementError
from ...runtime.bundle import AUDITS_FOLDER
from ...runtime.engines import BACKENDS, HERE, Backend, Machine, nearest_here
from ...runtime.images import Batch
from ...runtime.manifest import FP32, REFERENCE, Variant
from ...runtime.terms import Norm, Terms
from ...runtime.words import first_few, printable
from ..result import NotAudited
from .model import ModelUnderTest, first_alike
from .remote import RemoteEngine


@dataclass(frozen=True)
class Lineup:
    models: Sequence[ModelUnderTest]
    """The reference first."""
    shape: InputShape
    classes: Classes
    seen: Fingerprints = field(default_factory=Fingerprints)
    not_audited: tuple[NotAudited, ...] = ()
    multi_label: bool = False
    third_party: bool = False
    """Whether the user described its preprocessing, and its training images are unknown."""
    input_step: float | None = None
    """For a model with integer input, the change of a pixel that moves it by one."""
    notes: tuple[str, ...] = ()
    trained_eps: float | None = None
    """The L-infinity eps of the model's adversarial training."""
    bundle_terms: Terms | None = None
    fewest_images: int = 0
    """On fewer, a PASS would not count in the bundle."""
    undo_options: Callable[[Batch], Batch] | None = None
    """If the user gave the reference a mean or a deviation: changes images so that those have no effect."""
    baselines: Sequence[ModelUnderTest] = ()
    """A bundle's `fp32` on each engine where it is not among the models, to time the variants against."""
    against_fp32: bool = True
    """Whether a variant has to be faster than `fp32` to be served."""
    in_vain: bool = False
    """Whether every variant that differs from the reference needs another machine."""
    name: str = ""
    """What a bundle was made from."""

    def known_eps(self, norm: Norm) -> tuple[float | None, str]:
        """Give the eps to take if the user named none, and where it is from."""
        if (terms := self.bundle_terms) and terms.eps and terms.norm == norm and terms.eps != self.trained_eps:
            return terms.eps, "that of the bundle's terms"
        return self.trained_eps if norm == "linf" else None, "the one that the model was adversarially trained with"


def bundle_lineup(
    bundle: Bundle, variants: Sequence[str], backend: str | None, url: str | None = None, machine: Machine = HERE
) -> Lineup:
    """Line up `variants`, or all that the machine runs, each on its engine or on `backend`; or what `url` serves."""
    manifest, judge_of = bundle.manifest, partial(bundle.backend_for, name=backend, machine=machine)
    usual = judge_of(variants)
    if REFERENCE in variants:
        raise InputError(f"{REFERENCE} is what the variants are compared with: name another --variant")
    judges = {name: judge_of([name]) if v.target else usual for name, v in manifest.variants.items()}
    deployed = [name for name, judge in judges.items() if name in bundle.deployed_by(judge)]
    wanted = [name for name in variants or deployed if name != REFERENCE]
    own, notes = _reference_backend(usual, [bundle.variant(name).sha256 for name in (REFERENCE, *wanted)])
    engines = {REFERENCE: bundle.open_engine(REFERENCE, own)}
    left_out = {name: _why_left_out(each, name in deployed, machine) for name, each in manifest.variants.items()}
    if url is None:
        for name in wanted:
            try:
                engines[name] = bundle.open_engine(name, judges[name])
            except RequirementError as error:  # One engine that cannot load its variant need not stop the others.
                if variants or judges[name] is usual:
                    raise
                left_out[name] = str(error)
    else:
        remote = RemoteEngine(url, bundle)
        if remote.variant != REFERENCE and bundle.paths_of(remote.variant):
            raise InputError(f"a server keeps the paths of {remote.variant} secret: run the audit on its machine")
        if remote.variant == REFERENCE or set(variants) - {remote.variant} or remote.runs_on.backend not in BACKENDS:
            raise InputError(f"{url} serves {remote.variant}: restart it with the --variant that is to be audited")
        bundle.check_probes(remote.variant, remote)
        engines[remote.variant], deployed = remote, bundle.deployed_by(BACKENDS[remote.runs_on.backend])
        notes = (
            f"the verdict is bound to the server's engine: copy {AUDITS_FOLDER}/ from this bundle into the server's",
            f"{FP32} was not timed on that engine: `edgeproof bench` there shows whether {remote.variant} is faster",
        )

    models = []
    for name, engine in engines.items():
        variant, model = bundle.variant(name), ModelUnderTest.of(ModelFile.in_bundle(bundle, name), engine)
        altered = manifest.paths or variant.steps or (variant.tuning and variant.tuning.fine_tuned)
        if name not in deployed:
            model = model.doubted(f"it is made for {variant.target}, and was only simulated on this backend")
        models.append(replace(model, made_from_reference=not altered))
        del left_out[name]
    left_out |= dict.fromkeys(manifest.unknown_variants, "it needs a newer edgeproof")
    if in_vain := bool(left_out and not variants and len(set(first_alike(models).values())) == 1):
        doubt = (
            f"it is the reference, byte for byte, and what differs from that ({first_few(list(left_out))}) does not "
            f"run {machine.place}: audit the bundle with --on its device, or export a variant for this machine"
        )
        models[1:] = [model.doubted(doubt) for model in models[1:]]
    timed = [] if url or manifest.fp32_is_last_resort else [name for name in wanted if name in engines]
    untimed = {judges[name] for name in timed} - {usual for name in timed if name == FP32}
    baselines = (bundle.open_engine(FP32, backend) for backend in untimed)
    return Lineup(
        models,
        manifest.input,
        Classes(manifest.classes, manifest.class_ids),
        Fingerprints(bundle.read_fingerprints()),
        not_audited=tuple(NotAudited(name=name, reason=reason) for name, reason in left_out.items()),
        multi_label=manifest.activation == "sigmoid",
        third_party=manifest.provenance.training is None,
        notes=notes,
        trained_eps=manifest.provenance.adversarial_eps,
        baselines=[ModelUnderTest(FP32, "fp32", engine, None, bundle.paths_of(FP32)) for engine in baselines],
        against_fp32=not manifest.fp32_is_last_resort,
        in_vain=in_vain,
        name=printable(f"{manifest.provenance.model}, in {bundle.folder.resolve().name}/"),
    )


def _reference_backend(judge: type[Backend], files: Sequence[str]) -> tuple[type[Backend], tuple[str, ...]]:
    """Choose where the first of these files runs, and give a note if that is not where the others do.

    No device will serve the reference, so it is spared that work, unless that very file is to be judged there.
    """
    if len(files) == 1 or files[0] in files[1:] or (own := nearest_here(judge)) is judge:
        return judge, ()
    return own, ("the reference ran here and not on the device, so its latency is this machine's",)


def _why_left_out(variant: Variant, deployed: bool, machine: Machine) -> str:
    if deployed or not variant.target:
        return "this audit was of another variant"
    if (backend := machine.backends[variant.target]).obstacle():
        return f"it needs the {variant.target} backend"
    able = backend.deploys(variant.target, variant.precision)
    return "this audit was on another backend" if able else f"there is no {variant.precision} {machine.place}"


def file_lineup(
    sources: Sequence[GivenModel], given: Preprocessing, dataset: Dataset, backend: type[Backend]
) -> Lineup:
    """Line up one third-party model, or a reference and a candidate, each fed as it says or as `given` describes."""
    paths, data = list(map(as_path, sources)), dataset.train
    read = read_pair(sources[0], sources[1], given, data) if sources[1:] else [read_original(sources[0], given, data)]
    names = next(
        (names for names in ([each.name for each in read], list(map(str, paths))) if len(set(names)) == len(paths)),
        [f"{paths[0].name} (reference)", paths[-1].name],
    )
    # Both see the same pixels, so a file that says how photos are scaled for it says so for the other too.
    recorded = [recorded_shape(each.file.model) for each in read]
    square: list[Preprocessing] = [{"crop": s.height} for s in recorded if s and s.height == s.width]
    files = []
    for name, original, own in zip(names, read, recorded, strict=True):
        described = square[0] | original.given if square and not own else original.given
        files.append(ModelFile.third_party(replace(original, name=printable(name), given=described), data))
    (reference, *_), count = files, len(files[0].classes.names)
    shape, *others = [file.shape for file, own in zip(files, recorded, strict=True) if own] or [reference.shape]
    if (files[-1].shape.chw, len(files[-1].classes.names)) != (reference.shape.chw, count):
        raise InputError(
            f"{paths[1]} maps {files[1].shape.chw} to {len(files[1].classes.names)} classes, and its reference "
            f"{reference.shape.chw} to {count}: they cannot be compared"
        )
    if others and others != [shape]:
        raise InputError(f"{paths[1]} says that its images are scaled in another way than its reference's")
    own, *others = [file.classes for file in files if file.classes.named] or [None]
    if "classes" not in given and own and any(each and each.names != own.names for each in others):
        raise InputError(f"{paths[1]} names other classes than its reference: if they are the same, give --classes")
    classes, notes = model_classes(count, given.get("classes"), own, dataset), [n for each in read for n in each.notes]
    interfaces = [file.interface for file in files if file.interface]
    for file, interface in zip(files, interfaces, strict=True):
        notes += [f"{file.fault}, and such an answer counts as wrong"] * bool(file.fault)
        if interface.alone:
            notes.append(f"{file.name} was judged one image at a time, since its answers depend on their batch mates")
    if "classes" not in given and not own and not dataset.numbered and classes.names == dataset.classes:
        notes.append("the model's classes were taken to be the folders in alphabetical order; --classes sets another")
    otherwise = len({repr([each.normalises, *map(each.given.get, ("mean", "std", "bgr"))]) for each in read}) > 1
    first, placed = _reference_backend(backend, [file.identity for file in files])
    models = (ModelUnderTest.of(file, file.open(each)) for file, each in zip(files, (first, backend), strict=False))
    return Lineup(
        *([replace(model, made_from_reference=True, fed_otherwise=otherwise) for model in models], shape, classes),
        multi_label=any(file.activation == "sigmoid" for file in files),
        third_party=True,
        undo_options=interfaces[0].undone if given.keys() & read[0].given.keys() & {"mean", "std"} else None,
        input_step=max((max(each.step) for each in interfaces if each.dtype.kind != "f"), default=None),
        notes=(*dict.fromkeys(notes), *placed),
    )
