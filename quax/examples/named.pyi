from axnt.quax.examples.named import *
