"""What each op means. To add one, declare it in its family's module and list it here."""

from .declaration import Op
from .losses import CROSS_ENTROPY, NLL_LOSS
from .softmax import LOG_SOFTMAX

OPS: dict[str, Op] = {op.name: op for op in (NLL_LOSS, CROSS_ENTROPY, LOG_SOFTMAX)}
