"""Exports steps as stateful Core AI models, and runs and checks those on Apple's runtime."""

from axnt._export.model import Model
from axnt._export.refusals import UnsupportedError
from axnt._export.report import Report
from axnt._export.verification import Verification, VerificationError
from axnt.coreai._target import CoreAI

_target = CoreAI()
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
    "verify",
]
