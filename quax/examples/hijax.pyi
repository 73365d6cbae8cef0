from axnt.quax.examples.hijax import *
