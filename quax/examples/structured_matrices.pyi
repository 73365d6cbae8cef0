from axnt.quax.examples.structured_matrices import *
