"""Exports steps as stateful Core ML packages, and runs and checks those on any machine."""

from axnt._export.model import Model
from axnt._export.refusals import UnsupportedError
from axnt._export.report import Report
from axnt._export.verification import Verification, VerificationError
from axnt.coreml._pipeline import pass_pipeline
from axnt.coreml._target import CoreML

_target = CoreML()
export, export_functions = _target.export, _target.export_functions
load, verify = _target.load, _target.verify

__all__ = [
    "Model",
    "Report",
    "UnsupportedError",
    "Verification",
    "VerificationError",
    "export",
    "export_functions",
    "load",
    "pass_pipeline",
    "verify",
]
