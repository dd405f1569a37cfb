"""What each op means. To add one, declare it in its family's module and list it here."""

from .activations import LEAKY_RELU, PRELU, RELU
from .blocks import BATCH_TO_SPACE_ND, SPACE_TO_BATCH_ND
from .convolution_layouts import CONVOLUTIONS
from .declaration import Op
from .embeddings import EMBEDDING, EMBEDDING_BAG
from .heads import LINEAR_CROSS_ENTROPY, LINEAR_TOP_K
from .losses import CROSS_ENTROPY, NLL_LOSS
from .one_hot import ONE_HOT
from .padding import PAD
from .softmax import LOG_SOFTMAX

_FAMILIES = (
    (NLL_LOSS, CROSS_ENTROPY, LINEAR_CROSS_ENTROPY, LINEAR_TOP_K, LOG_SOFTMAX),
    (EMBEDDING, EMBEDDING_BAG, ONE_HOT),
    (RELU, LEAKY_RELU, PRELU),
    CONVOLUTIONS,
    (PAD, SPACE_TO_BATCH_ND, BATCH_TO_SPACE_ND),
)
OPS: dict[str, Op] = {op.name: op for family in _FAMILIES for op in family}
