from axnt.quax.examples.lora import *
