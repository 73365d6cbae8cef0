from axnt.quax.examples.prng import *
