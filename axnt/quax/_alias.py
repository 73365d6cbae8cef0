"""Makes `quax.examples.unitful` and the like the same modules as those under `axnt.quax`."""

import importlib
import importlib.util
import pickle
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Pickles from axnt 0.1.0 name these modules, which the quax on PyPI does not have.
_NAMED_IN_PICKLES = frozenset(
    [
        "quax._quaxified",
        "quax.examples.hijax",
        "quax.examples.hijax._types",
        "quax.examples.unitful._array",
        "quax.examples.unitful._units",
    ]
)


class _Alias:
    """A finder and loader. Without it, Python would run each file again under its second name."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("quax."):
            return None
        quax_is_ours = sys.modules.get("quax") is sys.modules["axnt.quax"]
        if (quax_is_ours or name in _NAMED_IN_PICKLES) and importlib.util.find_spec(f"axnt.{name}"):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"axnt.{module.__name__}")


class Unpickler(pickle.Unpickler):
    """Loads the classes that a pickle names as `quax.…` from axnt, whichever `import quax` gives.

    Example:
        ```python
        with open("state.pickle", "rb") as file:
            state = axnt.quax.Unpickler(file).load()
        ```
    """

    def find_class(self, module: str, name: str, /) -> Any:
        is_quax = module.partition(".")[0] == "quax"
        return super().find_class(f"axnt.{module}" if is_quax else module, name)


def install() -> None:
    sys.meta_path.insert(0, _Alias())
