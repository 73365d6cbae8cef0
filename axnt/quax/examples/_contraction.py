"""`dot_general` in terms of labelled axes, so that a rule can split one product into several."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jax import lax

Labels = list[int]
Labelled = tuple[Any, Labels]

EXTRA = -1  # A label that `label_axes` never gives.


def label_axes(lhs_ndim: int, rhs_ndim: int, numbers: Any) -> tuple[Labels, Labels, Labels]:
    """Labels for the axes of both operands and of the result. Paired axes share a label."""
    (lhs_contract, rhs_contract), (lhs_batch, rhs_batch) = numbers
    paired = dict(zip((*rhs_contract, *rhs_batch), (*lhs_contract, *lhs_batch)))
    lhs = list(range(lhs_ndim))
    rhs = [paired.get(axis, lhs_ndim + axis) for axis in range(rhs_ndim)]
    return lhs, rhs, [*lhs_batch, *_unpaired(lhs, rhs)]


def _unpaired(lhs: Labels, rhs: Labels) -> Labels:
    return [label for label in lhs if label not in rhs] + [r for r in rhs if r not in lhs]


def contract(
    x: Labelled, y: Labelled, keep: Collection[int], params: Mapping[str, Any]
) -> Labelled:
    """Multiplies two arrays, and sums over the labels that they share, but for those to `keep`."""
    (lhs, lhs_labels), (rhs, rhs_labels) = x, y
    shared = [label for label in lhs_labels if label in rhs_labels]
    batch = [label for label in shared if label in keep]
    summed = [label for label in shared if label not in keep]
    numbers = tuple((_axes(lhs_labels, each), _axes(rhs_labels, each)) for each in (summed, batch))
    changed = {"dimension_numbers": numbers, "out_sharding": None}
    result = lax.dot_general_p.bind(lhs, rhs, **{**params, **changed})
    return result, batch + _unpaired(lhs_labels, rhs_labels)


def arrange(x: Labelled, order: Labels) -> Any:
    array, labels = x
    return array if labels == order else lax.transpose(array, _axes(labels, order))


def _axes(labels: Labels, wanted: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(labels.index, wanted))
