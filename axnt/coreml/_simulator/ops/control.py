"""State and control flow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy import ndarray

Blocks = Sequence[Callable[..., tuple[ndarray, ...]]]


@dataclass(slots=True)
class Cell:
    """A state during one call."""

    value: ndarray
    written: bool = False


def write_state(input: Cell, data: ndarray) -> tuple[()]:
    if data.shape != input.value.shape:
        raise ValueError(f"a state of shape {input.value.shape} cannot hold shape {data.shape}")
    input.value, input.written = data, True
    return ()


def cond(pred: ndarray, blocks: Blocks) -> tuple[ndarray, ...]:
    if_true, if_false = blocks
    return if_true() if pred.item() else if_false()


def while_loop(loop_vars: Sequence[ndarray], blocks: Blocks) -> tuple[ndarray, ...]:
    condition, body = blocks
    while condition(*loop_vars)[0].item():
        loop_vars = body(*loop_vars)
    return tuple(loop_vars)


OPS: dict[str, Callable[..., Any]] = {
    "cond": cond,
    "read_state": lambda input: input.value,
    "while_loop": while_loop,
    "write_state": write_state,
}
