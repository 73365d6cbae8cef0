"""Makes `import quax` give `axnt.quax`.

The wheel ships this file as `quax.py`, which shares no path with the package `quax/` from PyPI, and
which that package outranks. The stubs beside this file are for type checkers.
"""

import sys

import axnt.quax

sys.modules[__name__] = axnt.quax
