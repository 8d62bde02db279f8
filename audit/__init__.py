"""Did export or quantization cost any robustness? Measured on the shipped file, by its engine."""

from .labelling import model_labelled
from .models.feeding import check_feeding
from .models.model import ModelUnderTest
from .options import ALL_CHECKS, Options, check_options
from .processes import torchrun_processes
from .report.outputs import AUDIT_FILES, REPORT_FILE, check_outside, unused_folder
from .report.wording import nothing_changed
from .result import AuditResult, Measurement
from .run import audit
from .sampling import Sampler, chunk_size, trial_size
from .screen import Screen, Screening
from .verdict.classes import ClassList
from .verdict.enough import fewest_for_a_pass, too_few_for_a_pass
from .verdict.keeping import summarise_data

__all__ = [
    "ALL_CHECKS", "AUDIT_FILES", "REPORT_FILE", "AuditResult", "ClassList", "Measurement", "ModelUnderTest", "Options",
    "Sampler", "Screen", "Screening", "audit", "check_feeding", "check_options", "check_outside", "chunk_size",
    "fewest_for_a_pass", "model_labelled", "nothing_changed", "summarise_data", "too_few_for_a_pass",
    "torchrun_processes", "trial_size", "unused_folder",
]  # fmt: skip
