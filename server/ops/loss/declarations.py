"""nll_loss and cross_entropy."""

import functools

from lossd.server.ops.core.attributes import INTEGER, NOT_NEGATIVE, POSITIVE, Attribute, number, one_of
from lossd.server.ops.core.declaration import Elements, Input, Op, Output, ValueAndGradient

from .checks import loss_shapes
from .positions import compact_nll_gradient, negative_log_likelihood, prepare_loss
from .softmax import row_softmax

_WEIGHTS = (
    Input("weight", "A weight for each class, shaped (C).", Elements.NUMERIC, optional=True),
    Input(
        "sample_weight",
        "A factor for each position's loss, which leaves the divisor alone.",
        Elements.NUMERIC,
        optional=True,
    ),
)
_ATTRIBUTES = (
    Attribute("reduction", "How the positions' losses are combined.", one_of("none", "mean", "sum"), "mean"),
    Attribute("ignore_index", "The label of positions that do not count.", INTEGER, -100),
    Attribute("denominator", "Replaces the mean's divisor, as gradient accumulation needs.", NOT_NEGATIVE),
    Attribute("axis", "The class axis: 1 by default, or 0 for 1-D input.", INTEGER),
)
_OUTPUTS = (
    Output("output", "The loss: a scalar, or a value for each position under the reduction 'none'."),
    Output("total_weight", "Σ weight[target] over counted positions; for probabilities, the number of positions."),
)

NLL_LOSS = Op(
    name="nll_loss",
    doc="The negative log-likelihood −weight[target]·input[target] at each position, reduced.",
    inputs=(
        Input(
            "input",
            "Log-probabilities shaped (C), (N, C) or (N, C, d…).",
            Elements.FLOAT,
            differentiable=True,
            backward_reads=False,
        ),
        Input("target", "Class indices, shaped like input without its class axis.", Elements.INTEGER),
        *_WEIGHTS,
    ),
    attributes=_ATTRIBUTES,
    outputs=_OUTPUTS,
    shapes=loss_shapes,
    prepare=functools.partial(prepare_loss, negative_log_likelihood),
    in_place={"grad_input": "input"},
    compact=compact_nll_gradient,
)

CROSS_ENTROPY = Op(
    name="cross_entropy",
    doc="The cross-entropy between softmax(input) and the target at each position, reduced.",
    inputs=(
        Input("input", "Logits shaped (C), (N, C) or (N, C, d…).", Elements.FLOAT, differentiable=True),
        Input(
            "target",
            "Class indices as for nll_loss, or probabilities shaped like input.",
            Elements.INTEGER_OR_FLOAT,
            differentiable=True,
            gradient_on_request=True,
        ),
        *_WEIGHTS,
    ),
    attributes=(
        *_ATTRIBUTES,
        Attribute(
            "label_smoothing",
            "The share of the target that is spread evenly over the classes.",
            number("a number from 0 to 1", lambda share: 0 <= share <= 1),
            0.0,
        ),
        Attribute(
            "z_loss",
            "Adds z_loss·lse² to each counted position, without its class weight.",
            NOT_NEGATIVE,
            0.0,
        ),
        Attribute("softcap", "Caps the scaled logits as softcap·tanh(z/softcap); −inf stays −inf.", POSITIVE),
        Attribute("logit_scale", "Multiplies the logits before anything else.", POSITIVE, 1.0),
    ),
    outputs=(
        *_OUTPUTS,
        Output("lse", "Each position's log Σ exp of the scaled and capped logits.", on_request=True),
        Output("argmax", "Each position's first likeliest class.", on_request=True),
        Output("entropy", "The entropy of each position's softmax, in nats.", on_request=True),
    ),
    shapes=loss_shapes,
    prepare=functools.partial(prepare_loss, row_softmax),
    value_and_gradient=ValueAndGradient("input", alias="logits"),
    in_place={"grad_input": "input", "grad_target": "target"},
)
