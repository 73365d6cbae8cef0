from axnt.quax.examples.unitful import *
