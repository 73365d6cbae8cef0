"""Makes `import quax` give the objects of `axnt.quax`."""

import importlib
import pkgutil
import sys

import axnt.quax

for _found in pkgutil.walk_packages(axnt.quax.__path__, "axnt.quax."):
    sys.modules[_found.name.removeprefix("axnt.")] = importlib.import_module(_found.name)
sys.modules[__name__] = axnt.quax
