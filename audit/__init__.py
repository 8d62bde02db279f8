"""Did export or quantization cost any robustness? Measured on the shipped file, by its engine."""

from .result import AuditResult, Candidate, Measurement
from .run import audit
from .twin import Twin

__all__ = ["AuditResult", "Candidate", "Measurement", "Twin", "audit"]
