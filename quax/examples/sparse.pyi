from axnt.quax.examples.sparse import *
