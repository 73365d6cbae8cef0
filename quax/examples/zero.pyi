from axnt.quax.examples.zero import *
