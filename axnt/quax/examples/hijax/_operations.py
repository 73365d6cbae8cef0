"""The arithmetic. Each primitive gives its numbers and its units; `Operation` derives the rest."""

from typing import Any

from jax import lax

from axnt.quax.examples.hijax._types import Operation
from axnt.quax.examples.unitful import _units
from axnt.quax.examples.unitful._units import Units


class Mul(Operation):
    compute = staticmethod(lax.mul)

    def result_units(self, *units: Units) -> Units:
        return _units.multiply(*units)


class Div(Operation):
    compute = staticmethod(lax.div)

    def result_units(self, *units: Units) -> Units:
        return _units.divide(*units)


class IntPow(Operation):
    compute = staticmethod(lax.integer_pow)

    def result_units(self, *units: Units) -> Units:
        exponent: Any = self.params["y"]
        return _units.power(units[0], exponent)


class Neg(Operation):
    compute = staticmethod(lax.neg)


class Sum(Operation):
    compute = staticmethod(lax.reduce_sum)


class Broadcast(Operation):
    compute = staticmethod(lax.broadcast_in_dim)


class Cast(Operation):
    compute = staticmethod(lax.convert_element_type)
