"""What is timed, by subject. A case gives each variant a function that builds what to call."""

import model_cases
import quax_cases
import step_cases
import tracing_cases

SUBJECTS = {
    "steps": step_cases.CASES,
    "tracing": tracing_cases.CASES,
    "models": model_cases.CASES,
    "quax": quax_cases.CASES,
}
CASES = {name: case for cases in SUBJECTS.values() for name, case in cases.items()}
