"""Exports steps as stateful Core ML packages, and runs and checks those on any machine."""

from axnt.coreml._export import export, export_functions
from axnt.coreml._report import Report
from axnt.coreml._runtime import Model, load
from axnt.coreml._verify import Verification, VerificationError, verify

__all__ = [
    "Model",
    "Report",
    "Verification",
    "VerificationError",
    "export",
    "export_functions",
    "load",
    "verify",
]
