"""Reading the files of every released format. All that edgeproof knows of earlier releases is here."""

import json
from typing import Any, TypeVar, get_args

from .errors import InputError
from .schema import Record

__all__ = ["R", "parse_versioned"]

R = TypeVar("R", bound=Record)

_PUBLIC_SETS = ("mnist", "fashion-mnist", "cifar10", "cifar100", "svhn", "stl10", "fashion-mnist-sample")


def parse_versioned(kind: type[R], text: str | bytes, origin: object) -> R:
    """Parse a record of any released version, and tell a file from a later release apart from a damaged one."""
    fields = json.loads(text)
    known = max(get_args(kind.model_fields["format_version"].annotation))
    found = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(found, int):
        raise ValueError("it has no format_version")
    if found > known:
        raise InputError(f"{origin} has format version {found}, and this edgeproof reads {known}: upgrade it")
    for name, last_version, migrate in _MIGRATIONS:
        if name == kind.__name__ and found <= last_version:
            fields |= migrate(fields)
    return kind.model_validate(fields)


def _checkpoint_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Its fingerprints are of JPEGs that were decoded whole, but a public set's own splits hold no large JPEG."""
    public = fields["training"]["source"] in _PUBLIC_SETS and fields["training"]["split_seed"] is None
    return {"input": fields["input"] | {"reduces_jpegs": public}}


def _verdict_2(fields: dict[str, Any]) -> dict[str, Any]:
    """Bundles had no terms, and any FAIL stood."""
    method, terms = fields.get("method", 1), fields["terms"]
    faults = {
        "did not attack its rounding": method < 2,
        "let a gain in one corruption hide a loss in another": "corruption" in terms["checks"],
        "may have left out the attack on too few images": terms.get("unattacked") == "fragile",
    }
    outdated = next((fault for fault, applies in faults.items() if applies), None)
    return {"method": method, "outdated": outdated, "on_any_terms": True}


# The kind of record, the last version that needs the migration, and the fields that it changes. Older files need none
# where a field's default says what they meant, as `reduces_jpegs` does for a manifest of version 1.
_MIGRATIONS = (("CheckpointInfo", 1, _checkpoint_1), ("AuditRecord", 2, _verdict_2))
