"""What each op means. To add one, declare it in its family's module and list it here."""

from .core.declaration import Op
from .embedding.declarations import EMBEDDING, EMBEDDING_BAG
from .embedding.many import EMBEDDING_BAGS
from .embedding.one_hot import ONE_HOT
from .head.declarations import LINEAR_CROSS_ENTROPY, LINEAR_TOP_K, SAMPLED_CROSS_ENTROPY
from .loss.declarations import CROSS_ENTROPY, NLL_LOSS
from .loss.softmax import LOG_SOFTMAX
from .nn.activations import LEAKY_RELU, PRELU, RELU
from .nn.blocks import BATCH_TO_SPACE_ND, SPACE_TO_BATCH_ND
from .nn.convolution_layouts import CONVOLUTIONS
from .nn.padding import PAD

_FAMILIES = (
    (NLL_LOSS, CROSS_ENTROPY, LINEAR_CROSS_ENTROPY, SAMPLED_CROSS_ENTROPY, LINEAR_TOP_K, LOG_SOFTMAX),
    (EMBEDDING, EMBEDDING_BAG, EMBEDDING_BAGS, ONE_HOT),
    (RELU, LEAKY_RELU, PRELU),
    CONVOLUTIONS,
    (PAD, SPACE_TO_BATCH_ND, BATCH_TO_SPACE_ND),
)
OPS: dict[str, Op] = {op.name: op for family in _FAMILIES for op in family}
