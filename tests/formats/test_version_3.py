"""Verdicts of format version 3, with their bundle and evidence, which every later release must open whole."""

import json
import shutil
from pathlib import Path

from fields import within

from edgeproof.runtime import Bundle
from edgeproof.runtime.records import Verdicts, read_records
from edgeproof.runtime.verify import verify

V3 = Path(__file__).parent / "v3"


def test_the_bundle_opens_with_its_ships_terms_and_those_that_were_set_since():
    bundle = Bundle.open(V3 / "bundle")
    assert within(json.loads((V3 / "bundle/manifest.json").read_text()), bundle.manifest.model_dump(mode="json"))
    written = sorted((json.loads(file.read_text()) for file in V3.glob("bundle/audits/*")), key=lambda r: r["created"])
    pairs = zip(written, read_records(bundle), strict=True)
    assert all(within(fields, record.model_dump(mode="json")) for fields, record in pairs)
    terms = bundle.manifest.terms, Verdicts(bundle, read_records(bundle)).terms
    assert [(each.terms.max_drop, each.data.name) for each in terms] == [(0.1, "hues.npz"), (0.2, "hues.npz")]


def test_the_evidence_replays_with_its_labels(tmp_path):
    result = verify(shutil.copytree(V3 / "bundle", tmp_path / "b"), evidence=V3 / "evidence.npz")
    assert (result.verdict, result.variants[0].drops["clean-labels"].mean) == ("consistent", 0)
