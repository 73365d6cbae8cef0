"""A branch's name: a format string over the arguments of a call."""

import inspect
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from axnt._tracing import jax_internals

jax_internals.hide_from_tracebacks(__file__)

_FORMATTER = string.Formatter()
# These also find one that the caller has already formatted into a string.
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_TRACER = re.compile(r"Tracer[<(]|Traced<")


def fields_of(template: str) -> list[str]:
    """What each pair of braces names, also within a format specification, as in `{i:0{width}}`."""
    return [
        each
        for _, field, specification, _ in _FORMATTER.parse(template)
        if field is not None
        for each in (field, *fields_of(specification or ""))
    ]


class BranchName:
    def __init__(self, template: str, signature: inspect.Signature) -> None:
        self.template, self.signature, self.fields = template, signature, fields_of(template)
        self.names = {re.split(r"[.\[]", field)[0] for field in self.fields}
        for name in sorted(self.names - signature.parameters.keys()):
            raise ValueError(
                f"Branch {template!r} uses {name!r}, which is not among the parameters "
                f"{signature}. Name a parameter, or double the braces to keep them."
            )
        parameters = signature.parameters.values()
        self.positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        arguments = dict(zip(self.positional, args))
        if not self.names <= arguments.keys():  # Binding costs more than the rest of the call.
            bound = self.signature.bind(*args, **kwargs)
            bound.apply_defaults()
            arguments = bound.arguments
        for field in self.fields:
            self._check(_FORMATTER.get_field(field, (), arguments)[0])
        return self.template.format_map(arguments)

    def _check(self, value: Any) -> None:
        if type(value) is int:
            return
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)):
            raise self._traced()
        text = f"{value} {value!r}" if "!r" in self.template else f"{value}"
        if _TRACER.search(text):
            raise self._traced()
        if _ADDRESS.search(text):
            raise TypeError(
                f"Branch {self.template!r} would be named after the address of {value!r}, which "
                'changes from run to run. Use an attribute, as in "{self.name}".'
            )

    def _traced(self) -> TypeError:
        return TypeError(
            f"Branch {self.template!r} is named after a traced value. Pass a Python int or "
            "string, and keep it static. To give each iteration of a scan its own state, use "
            '`managed("layers", per_iteration=True)`.'
        )
