from axnt.quax.experimental.hijax import *
