from axnt.quax import *
from axnt.quax import __version__ as __version__
