from datetime import datetime

import pytest

from edgeproof.runtime import Bundle, InputError, load
from edgeproof.runtime.engines import CpuEngine
from edgeproof.runtime.records import AuditRecord, write_record
from edgeproof.runtime.verdict import Drop, Terms

TERMS = Terms(eps=0.1, norm="linf", pixels="float", effort="standard", checks=("clean", "adversarial"), max_drop=0.02)
HERE = CpuEngine.identity()


def terms(**changes):
    return {"terms": TERMS.model_copy(update=changes)}


def failure(check, **changes):
    return {"verdict": "fail", "drops": {check: Drop(mean=0.1, lower=0.05, upper=0.15)}, **terms(**changes)}


@pytest.mark.parametrize(
    ("records", "served"),
    [
        ([], "fp32"),
        ([{}], "int8-cpu"),
        ([{}, {"variant": "fp32", "latency_ms": 0.5}], "fp32"),
        ([{}, {"variant": "fp32", "latency_ms": 2}], "int8-cpu"),
        ([{"fp32_latency_ms": 0.5}], "fp32"),
        ([{"fp32_latency_ms": 2}], "int8-cpu"),
        ([{"fp32_latency_ms": 0.5}, {"variant": "fp32", "verdict": "fail"}], "int8-cpu"),
        ([{"verdict": "inconclusive"}], "fp32"),
        ([terms(effort="quick")], "fp32"),
        ([terms(checks=("clean", "corruption"))], "fp32"),
        ([{"verdict": "fail"}, {}], "fp32"),
        ([{"verdict": "fail", **terms(eps=0.3)}, {}], "int8-cpu"),
        ([failure("adversarial", effort="full"), {}], "fp32"),
        ([failure("adversarial", eps=0.05), {}], "fp32"),
        ([failure("adversarial", eps=0.3), {}], "int8-cpu"),
        ([failure("clean", eps=0.3), {}], "fp32"),
        ([{"sha256": "0" * 64}], "fp32"),
        ([{"engine": HERE.model_copy(update={"processor": "another"})}], "fp32"),
        ([{"engine": HERE.model_copy(update={"version": "0.1"})}], "fp32"),
        ([{"variant": "fp32", "verdict": "fail", **terms(effort="quick")}], "reference"),
    ],
)
def test_audits_choose_the_variant(copy_bundle, records, served):
    bundle = Bundle.open(copy_bundle("apode"))
    for changes in records:
        name = changes.get("variant", "int8-cpu")
        passing = {
            "created": datetime(2026, 1, 1),
            "variant": name,
            "sha256": bundle.variant(name).sha256,
            "reference_sha256": bundle.variant("reference").sha256,
            "engine": HERE,
            "terms": TERMS,
            "samples": 1000,
            "verdict": "pass",
            "reasons": (),
            "drops": {},
            "latency_ms": 1,
        }
        write_record(bundle, AuditRecord(**passing | changes))
    assert load(bundle.folder).variant == served


def test_a_damaged_record_is_not_skipped(copy_bundle):
    bundle = copy_bundle("apode")
    (bundle / "audits").mkdir()
    (bundle / "audits/fp32-0.json").write_text("{")
    with pytest.raises(InputError, match=r"fp32-0\.json is damaged"):
        load(bundle)
