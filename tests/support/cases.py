"""A small call of each op that has a gradient."""

import torch

LABELS, BAGS = torch.tensor([2, -100, 0]), torch.tensor([[0, 2, 2], [3, 1, 0]])
HEAD = {"input": (3, 2), "linear_weight": (4, 2), "linear_bias": (4,)}
COSINE_HEAD = {"input": (3, 2), "linear_weight": (4, 2)}
MARGINS = {"cosine": True, "logit_scale": 3, "margin": 0.2, "angular_margin": 0.4}
FEATURES = {"input": BAGS.flatten(), "sizes": torch.tensor([[2, 4], [2, 2]]), "batch_size": 2, "mode": "sum,max"}
WINDOW = {"stride": (2, 1), "padding": 1, "dilation": (1, 2)}
WEIGHTS = {"weight": torch.tensor([1, 2, 0.5, 3]), "sample_weight": torch.tensor([2, 1, 0.25])}

# The op, the shape of each input that has a gradient, and the other arguments.
CASES = [
    ("nll_loss", {"input": (3, 4)}, {"target": LABELS, **WEIGHTS}),
    ("cross_entropy", {"input": (3, 4)}, {"target": LABELS, "label_smoothing": 0.1, "z_loss": 0.1, **WEIGHTS}),
    ("cross_entropy", {"input": (3, 4), "target": (3, 4)}, {"softcap": 2, "logit_scale": 0.7, "reduction": "none"}),
    ("linear_cross_entropy", HEAD, {"target": LABELS, **WEIGHTS}),
    ("linear_cross_entropy", HEAD | {"target": (3, 4)}, {"reduction": "none"}),
    ("linear_cross_entropy", COSINE_HEAD, {"target": LABELS, "label_smoothing": 0.1, **MARGINS}),
    ("sampled_cross_entropy", HEAD, {"target": LABELS, "negatives": BAGS[0], "log_q": WEIGHTS["sample_weight"]}),
    ("sampled_cross_entropy", COSINE_HEAD, {"target": LABELS, "negatives": BAGS.T, **MARGINS}),
    ("log_softmax", {"input": (3, 4)}, {"axis": 0}),
    ("embedding", {"weight": (4, 2)}, {"input": BAGS}),
    ("embedding_bag", {"weight": (4, 2), "per_sample_weights": (2, 3)}, {"input": BAGS, "mode": "sum"}),
    ("embedding_bag", {"weight": (4, 2)}, {"input": BAGS, "mode": "mean", "padding_idx": 1}),
    ("embedding_bag", {"weight": (4, 2)}, {"input": BAGS, "mode": "max"}),
    ("embedding_bags", {"weight_0": (4, 2), "weight_1": (4, 1), "per_sample_weights": (6,)}, FEATURES),
    ("relu", {"input": (3, 4)}, {"threshold": 0.2}),
    ("leaky_relu", {"input": (3, 4)}, {"alpha": 0.3}),
    ("prelu", {"input": (2, 3, 2), "slope": (3,)}, {}),
    *[("pad", {"input": (2, 3)}, {"before": [1, 3], "after": [0], "mode": m}) for m in ("constant", "edge", "reflect")],
    ("conv2d_nchw", {"input": (1, 2, 3, 3), "weight": (4, 1, 2, 2)}, {"groups": 2, **WINDOW}),
    ("conv2d_hwcn", {"input": (3, 3, 2, 1), "weight": (2, 2, 2, 3)}, WINDOW),
    ("depthwise_conv2d_nchw", {"input": (1, 2, 3, 3), "weight": (2, 2, 2, 2)}, WINDOW),
    ("depthwise_conv2d_nhwc", {"input": (1, 3, 3, 2), "weight": (2, 2, 2, 2)}, WINDOW),
    ("group_conv2d_ngchw", {"input": (1, 2, 2, 2, 3), "weight": (2, 2, 1, 2, 2)}, WINDOW),
    ("space_to_batch_nd", {"input": (2, 3, 2)}, {"block_shape": [2], "pad_before": [1]}),
    ("batch_to_space_nd", {"input": (4, 2, 2)}, {"block_shape": [2], "crop_end": [1]}),
]
