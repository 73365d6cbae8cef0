from axnt.quax.examples import hijax as hijax
from axnt.quax.examples import lora as lora
from axnt.quax.examples import named as named
from axnt.quax.examples import prng as prng
from axnt.quax.examples import sparse as sparse
from axnt.quax.examples import structured_matrices as structured_matrices
from axnt.quax.examples import unitful as unitful
from axnt.quax.examples import zero as zero
