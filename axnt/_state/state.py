"""`State`: an immutable tree of named values."""

import itertools
import threading
import weakref
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, ClassVar, NoReturn

import jax

from axnt._tracing import jax_internals

Path = tuple[str, ...]

_REPR_ENTRIES = 12
_REPR_WIDTH = 88
_new_tuple = tuple.__new__


class State(tuple[Any, ...]):
    """Named state, as a pytree whose leaves are in sorted key order.

    Read an entry as `state.momentum` or `state["layer.0"]`. A branch is a nested `State`. `keys`,
    `values`, `items` and `get` are as for a mapping, unless a key has that name.

    Example:
        ```python
        state = State(count=0, encoder=State(cache=jnp.zeros(4)))
        state = state._replace(count=1)
        ```
    """

    __slots__ = ()
    _fields: ClassVar[tuple[str, ...]]
    _positions: ClassVar[dict[str, int]]

    def __new__(cls, entries: Mapping[str, Any] | None = None, /, **named: Any) -> "State":
        if isinstance(entries, State):
            entries = entries._asdict()
        named = {**(entries or {}), **named}
        for key in named:
            if not isinstance(key, str):
                raise TypeError(f"State keys are strings, and {key!r} is not. Use {str(key)!r}.")
        fields = tuple(sorted(named))
        return _build(fields, [named[key] for key in fields])

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if key not in self._positions:
                raise KeyError(self._lacks(key))
            key = self._positions[key]
        return tuple.__getitem__(self, key)

    def __getattr__(self, name: str) -> Any:
        if name not in self._positions or name.startswith("__"):
            raise AttributeError(self._lacks(name))
        return self[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._fields]

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"A State is immutable. Use `state._replace({name}=...)`.")

    def __contains__(self, key: object) -> bool:
        return key in self._positions

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and tuple.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (dict(items(self)),)

    def __repr__(self) -> str:
        return describe(self)

    def keys(self) -> KeysView[str]:
        return self._positions.keys()

    def values(self) -> ValuesView[Any]:
        return self._asdict().values()

    def items(self) -> ItemsView[str, Any]:
        return self._asdict().items()

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._positions else default

    def _asdict(self) -> dict[str, Any]:
        """The entries of this level, as a new dict."""
        return dict(items(self))

    def _replace(self, /, **changes: Any) -> "State":
        """A copy with other values for keys that it already has."""
        for key in changes:
            if key not in self._positions:
                raise ValueError(self._lacks(key))
        return State(dict(items(self)), **changes)

    def _lacks(self, key: str) -> str:
        return f"This State has no {key!r}. Its keys: {_list_keys(self._fields) or 'none'}"


def _list_keys(keys: tuple[str, ...]) -> str:
    return ", ".join(keys[:_REPR_ENTRIES]) + ", ..." * (len(keys) > _REPR_ENTRIES)


# Pickles name the public path, which outlives any private module.
State.__module__ = "axnt"


_MAPPING_METHODS = ("get", "items", "keys", "values")
_TUPLE_METHODS = ("count", "index")


def _entry_attribute(name: str) -> property:
    return property(lambda self: State.__getattr__(self, name))


def _from_values(cls: type[State], /, *values: Any) -> State:
    return _new_tuple(cls, values)  # JAX calls this for each State that a jitted step returns.


def _make_class(fields: tuple[str, ...]) -> type[State]:
    """JAX flattens a tuple with `_fields` in C++, and tells key sets apart by their class."""
    hidden = [*_TUPLE_METHODS, *(name for name in _MAPPING_METHODS if name in fields)]
    namespace = {
        **{name: _entry_attribute(name) for name in hidden},
        "__slots__": (),
        "__module__": "axnt",
        "__qualname__": f"State[{_list_keys(fields)}]",  # For JAX's messages on mismatched trees.
        "__new__": _from_values,
        "_fields": fields,
        "_positions": {key: i for i, key in enumerate(fields)},
    }
    cls = type("State", (State,), namespace)
    jax_internals.serialise_family(
        "axnt.State", cls, fields, lambda keys, values: State(dict(zip(keys, values)))
    )
    return cls


# Weak, so that a state whose keys keep changing does not leave a class behind for each set.
_classes: weakref.WeakValueDictionary[tuple[str, ...], type[State]] = weakref.WeakValueDictionary()
_classes_lock = threading.RLock()


def _build(fields: tuple[str, ...], values: Iterable[Any]) -> State:
    with _classes_lock:
        cls = _classes.get(fields) or _classes.setdefault(fields, _make_class(fields))
    return _new_tuple(cls, values)


EMPTY = State()


def items(state: State) -> Iterator[tuple[str, Any]]:
    return zip(state._fields, state)


def show_path(path: Path) -> str:
    return repr("/".join(path))


def as_branch(given: Any) -> State | None:
    """`given` as a State, if it is one, a mapping with string keys or a namedtuple."""
    if isinstance(given, State):
        return given
    if isinstance(given, tuple) and hasattr(given, "_fields"):
        return State(dict(zip(given._fields, given)))
    is_named = isinstance(given, Mapping) and all(isinstance(key, str) for key in given)
    return State(given) if is_named else None


def as_state(given: Any, path: Path = ()) -> State:
    """One level of what a caller passed as state. Deeper dicts may be branches or values."""
    if isinstance(given, State):
        return given
    if given is None:
        return EMPTY
    if (state := as_branch(given)) is not None:
        return state
    if isinstance(given, Mapping):
        return State(given)  # This names the key that is not a string.
    if path:
        raise TypeError(
            f"State {show_path(path)} is a branch, so it takes a State or a mapping, not "
            f"{describe(given)}. Leave it out to start from the defaults."
        )
    if given is ...:
        raise TypeError("`...` stands for the state only in a call to a `@managed` function.")
    raise TypeError(
        f"The state must be None, a State, a mapping or a namedtuple, not {describe(given)}. "
        "It comes before the other arguments: `state, y = step(state, x)`. If this is a "
        "`@managed` child in another step, write `child(..., x)`."
    )


# For each branch that changes, after its parent: what it was, and its new values.
_Drafts = dict[Path, tuple[State, dict[str, Any]]]


def _draft(drafts: _Drafts, path: Path) -> tuple[State, dict[str, Any]]:
    if path not in drafts:
        parent, _ = _draft(drafts, path[:-1])
        position = parent._positions.get(path[-1])
        was = EMPTY if position is None else as_state(tuple.__getitem__(parent, position), path)
        drafts[path] = was, {}
    return drafts[path]


def _changed(state: State, changes: dict[str, Any]) -> State:
    values, positions = [*state], state._positions
    for name in changes:
        if name not in positions:
            return State(state._asdict() | changes)
        values[positions[name]] = changes[name]
    return _new_tuple(type(state), values)


def with_entries(state: State, entries: Iterable[tuple[Path, Any]]) -> State:
    """`state`, with a new value at each path."""
    top: dict[str, Any] = {}
    drafts: _Drafts = {(): (state, top)}
    for path, value in entries:
        changes = top if len(path) == 1 else _draft(drafts, path[:-1])[1]
        changes[path[-1]] = value
    while len(drafts) > 1:
        path, draft = drafts.popitem()
        _, siblings = drafts[path[:-1]]
        if path[-1] in siblings:
            raise RuntimeError(f"{path[-1]!r} is both a key and a branch. Rename one of them.")
        siblings[path[-1]] = _changed(*draft)
    return _changed(state, top)


def entries_of(state: State, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each key's path and value, through all branches."""
    for key, value in items(state):
        if isinstance(value, State):
            yield from entries_of(value, (*path, key))
        else:
            yield (*path, key), value


class _Text(str):
    __repr__ = str.__str__


def _describe_leaf(leaf: Any) -> Any:
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        return leaf
    return _Text(f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]")


def describe(tree: Any, indent: int = 0) -> str:
    """A tree with shapes and dtypes in place of its arrays. Long levels are cut short."""
    if not isinstance(tree, State):
        return repr(jax.tree.map(_describe_leaf, tree))
    parts = [
        f"{key if key.isidentifier() else repr(key)}={describe(value, indent + 2)}"
        for key, value in itertools.islice(items(tree), _REPR_ENTRIES)
    ]
    if len(tree) > _REPR_ENTRIES:
        parts.append(f"... {len(tree) - _REPR_ENTRIES} more")
    line = f"State({', '.join(parts)})"
    if indent + len(line) <= _REPR_WIDTH and "\n" not in line:
        return line
    margin = " " * indent
    return "State(\n" + "".join(f"{margin}  {part},\n" for part in parts) + f"{margin})"
