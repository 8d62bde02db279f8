from datetime import datetime

import pytest

from edgeproof.runtime import Bundle, InputError, load
from edgeproof.runtime.engines import CpuEngine
from edgeproof.runtime.records import METHOD, AuditRecord, interface_digest, write_record
from edgeproof.runtime.terms import Terms
from edgeproof.runtime.verdict import Drop

TERMS = Terms(eps=0.1, norm="linf", pixels="float", effort="standard", checks=("clean", "adversarial"), max_drop=0.02)
HERE = CpuEngine.identity()


def terms(**changes):
    return {"terms": TERMS.model_copy(update=changes)}


def old(method):
    return {"format_version": 1, "method": method}


def failure(check, **changes):
    return {"verdict": "fail", "drops": {check: Drop(mean=0.1, lower=0.05, upper=0.15)}, **terms(**changes)}


CLEAN = terms(eps=None, checks=("clean",))
FRAGILE = terms(eps=None, checks=("clean",), unattacked="fragile")
ONLY_FP32 = terms(eps=None, checks=("clean",), unattacked="identical") | {"variant": "fp32", "latency_ms": 2}


@pytest.mark.parametrize(
    ("records", "served", "reason"),
    [
        ([], "fp32", "no faster variant has been audited"),
        ([{}], "int8-cpu", "covers clean images and attacks at L-infinity eps 25.5/255 (0.1), but not corrupted"),
        ([{}, {"variant": "fp32", "latency_ms": 0.5}], "fp32", "the fastest to pass"),
        ([{}, {"variant": "fp32", "latency_ms": 2}], "int8-cpu", "the fastest to pass"),
        ([{"fp32_latency_ms": 0.5}], "fp32", "slower here"),
        ([{"fp32_latency_ms": 2}], "int8-cpu", "the fastest to pass"),
        ([{"fp32_latency_ms": 0.5}, {"variant": "fp32", "verdict": "fail"}], "int8-cpu", "the fastest to pass"),
        ([{"verdict": "inconclusive"}], "fp32", "was inconclusive"),
        ([terms(effort="quick")], "fp32", "only a quick audit"),
        ([terms(checks=("clean", "corruption"), eps=None)], "int8-cpu", "but not attacks"),
        ([terms(checks=("clean",), eps=None), {"latency_ms": 1.1}], "int8-cpu", "and attacks at"),
        ([{"missing_classes": ("Bag",)}], "int8-cpu", "lacked (Bag)"),
        ([{"verdict": "fail"}, {}], "fp32", "a FAIL stands"),
        ([{}, failure("adversarial", effort="full")], "fp32", "a FAIL stands"),
        ([{}, failure("adversarial", eps=0.3)], "int8-cpu", "the fastest to pass"),
        ([{}, failure("clean", eps=0.3)], "fp32", "a FAIL stands"),
        ([{}, failure("corruption", checks=("corruption",))], "fp32", "a FAIL stands"),
        ([{"sets_terms": True}, failure("corruption", checks=("corruption",))], "int8-cpu", "the fastest to pass"),
        ([{}, failure("corruption", checks=("corruption",), effort="quick")], "int8-cpu", "the fastest to pass"),
        ([terms(model_labelled=True), failure("clean")], "fp32", "a FAIL stands"),
        ([ONLY_FP32, terms(eps=0.2) | {"verdict": "inconclusive"}, {}], "fp32", "its attack is at"),
        ([ONLY_FP32, terms(eps=None, checks=("clean",))], "fp32", "leaves out the adversarial check"),
        ([ONLY_FP32, {}], "int8-cpu", "the fastest to pass"),
        ([terms(eps=1 / 255) | {"verdict": "inconclusive"}, FRAGILE], "int8-cpu", "no adversarial robustness"),
        ([{"verdict": "inconclusive"}, FRAGILE], "fp32", "leaves out the adversarial check"),
        (
            [old(2) | failure("adversarial"), old(2) | CLEAN, old(2) | failure("clean") | {"variant": "fp32"} | CLEAN],
            "reference",
            "int8-cpu failed",
        ),
        ([{}, failure("clean", model_labelled=True)], "int8-cpu", "the fastest to pass"),
        ([failure("adversarial", eps=0.3), {}], "fp32", "a FAIL stands"),
        ([failure("adversarial", eps=0.3), {"sets_terms": True}], "int8-cpu", "the fastest to pass"),
        ([failure("clean"), terms(max_drop=0.04) | {"sets_terms": True}], "fp32", "a FAIL stands"),
        ([failure("clean"), terms(max_drop=0.06) | {"sets_terms": True}], "int8-cpu", "within 6 points"),
        (
            [{}, terms(max_drop=0.01) | {"sets_terms": True, "verdict": "inconclusive"}],
            "fp32",
            "not on the bundle's terms",
        ),
        ([{"verdict": "inconclusive"}, terms(pixels="uint8")], "fp32", "not on the bundle's terms"),
        ([failure("adversarial"), terms(norm="l2")], "fp32", "a FAIL stands"),
        ([failure("clean", max_drop=0.01), {}], "fp32", "a FAIL stands"),
        ([failure("clean") | {"engine": HERE.model_copy(update={"version": "0.1"})}, {}], "fp32", "a FAIL stands"),
        ([failure("clean") | {"sha256": "0" * 64}, {}], "int8-cpu", "the fastest to pass"),
        ([{"sha256": "0" * 64}], "fp32", "no faster variant has been audited"),
        ([{"engine": HERE.model_copy(update={"processor": "another"})}], "fp32", "passed on another engine"),
        ([{"engine": HERE.model_copy(update={"version": "0.1"})}], "fp32", "passed on another engine"),
        ([{"variant": "fp32", "verdict": "fail", **terms(effort="quick")}], "reference", "fp32 failed an audit"),
        ([old(1)], "fp32", "did not attack its rounding: run `edgeproof audit`"),
        ([old(1), {}], "int8-cpu", "the fastest to pass"),
        ([old(2)], "int8-cpu", "the fastest to pass"),
        ([old(2) | terms(checks=("clean", "corruption"))], "fp32", "hide a loss in another: run `edgeproof audit`"),
        ([old(2) | terms(checks=("clean",), eps=None, unattacked="fragile")], "fp32", "left out the attack"),
        ([old(2) | {"verdict": "inconclusive"}, old(2) | terms(max_drop=0.2)], "fp32", "not on the bundle's terms"),
        ([old(2), old(2) | failure("adversarial", eps=0.3)], "fp32", "a FAIL stands"),
    ],
)
def test_audits_choose_the_variant(copy_bundle, records, served, reason):
    bundle = Bundle.open(copy_bundle("apode"))
    for day, changes in enumerate(records, 1):
        name = changes.get("variant", "int8-cpu")
        passing = {
            "created": datetime(2026, 1, day),
            "method": METHOD,
            "variant": name,
            "sha256": bundle.variant(name).sha256,
            "reference_sha256": bundle.variant("reference").sha256,
            "interface_sha256": interface_digest(bundle.manifest),
            "engine": HERE,
            "terms": TERMS,
            "samples": 1000,
            "verdict": "pass",
            "reasons": (),
            "drops": {},
            "latency_ms": 1,
        }
        write_record(bundle, AuditRecord(**passing | changes))
    classifier = load(bundle.folder)
    assert classifier.variant == served
    assert reason in classifier.reason


def test_a_damaged_record_is_not_skipped(copy_bundle):
    bundle = copy_bundle("apode")
    (bundle / "audits").mkdir()
    (bundle / "audits/fp32-0.json").write_text("{")
    with pytest.raises(InputError, match=r"fp32-0\.json is damaged"):
        load(bundle)
