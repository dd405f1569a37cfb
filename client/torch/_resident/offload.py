"""Moves a model's tables to the server."""

from collections.abc import Callable, Container, Iterable

import torch.distributed as distributed
from torch import Tensor, nn

from lossd.client._client import Client
from lossd.client._handles import Normal
from lossd.client._headers import names
from lossd.client.torch._compile import eager
from lossd.client.torch._internals import has_gradient_hooks, swap_storage
from lossd.protos.errors import InvalidArgument, quoted

from .module_state import note_parameter
from .parameter import Parameter, form_cohort

_TABLES = nn.Embedding, nn.EmbeddingBag


@eager
def offload[Model: nn.Module](
    model: Model,
    *,
    only: str | Iterable[str] | Callable[[str, Tensor], bool] | None = None,
    prefix: str = "",
    exists: str = "error",
    checkpoint: str = "auto",
    client: Client | None = None,
    process_group: distributed.ProcessGroup | None = None,
) -> Model:
    """Turn the weights of the model's `nn.Embedding` and `nn.EmbeddingBag` modules into resident parameters, in place.

    Each is named `prefix` and its path in `named_parameters()`. `only` chooses among the tables by a function of that
    path and the weight, or lists paths: of modules, for the tables in them, or of any parameters. The other
    arguments are those of `Parameter`.

    A table on the meta device is drawn by the server, as its module would have drawn it.
    """
    if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in model.modules()):
        raise InvalidArgument("DDP has taken note of the model's parameters already. Offload it before you wrap it.")
    tables = {
        weight: module
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if isinstance(module, _TABLES) and name == "weight"
    }
    chosen = _choose(model, tables, only)
    local = {name: weight for name, weight in chosen.items() if not isinstance(weight, Parameter)}
    for name, weight in local.items():
        _check(name, weight, weight in tables)

    for name, weight in local.items():
        is_meta = weight.is_meta
        initial = Normal(weight.shape, dtype=weight.dtype) if is_meta else weight  # type: ignore[arg-type]
        options = {"exists": exists, "checkpoint": checkpoint, "client": client, "process_group": process_group}
        resident = Parameter(prefix + name, initial, requires_grad=weight.requires_grad, **options)  # type: ignore[arg-type]
        resident.place(weight.dtype, resident.device if is_meta else weight.device)
        _become(weight, resident)
        for module in model.modules():
            if any(each is weight for each in module.parameters(recurse=False)):
                note_parameter(module, name, weight)
        if is_meta and resident.link.is_new:
            _initialize(tables[weight])
    form_cohort(list(chosen.values()))  # type: ignore[arg-type]
    return model


def _choose(
    model: nn.Module,
    tables: Container[nn.Parameter],
    only: str | Iterable[str] | Callable[[str, Tensor], bool] | None,
) -> dict[str, nn.Parameter]:
    if only is None or callable(only):
        wanted = {each for name, each in model.named_parameters() if each in tables and (not only or only(name, each))}
    else:
        wanted, everything = set(), dict(model.named_parameters(remove_duplicate=False))
        for path in names(only):
            found = {
                each
                for name, each in everything.items()
                if name == path or (name.startswith(f"{path}.") and each in tables)
            }
            if not found:
                raise InvalidArgument(
                    f"only has {quoted(path)}, which is no parameter of the model and no module with a table."
                )
            wanted |= found
    if only is None and not wanted:
        raise InvalidArgument(
            f"the {type(model).__name__} has no nn.Embedding or nn.EmbeddingBag with a plain weight. Name what to "
            "offload with only=."
        )
    return {name: each for name, each in model.named_parameters() if each in wanted}


def _check(name: str, weight: nn.Parameter, is_table: bool) -> None:
    problem = None
    if type(weight) is not nn.Parameter:
        problem = f"it is a {type(weight).__name__}. Offload a plain parameter, before anything shards or wraps it"
    elif weight.grad is not None:
        problem = "it has a gradient. Call zero_grad() first"
    elif has_gradient_hooks(weight):
        problem = "it has hooks for its gradient, which would never run. Hook the lookup's output instead"
    elif weight.is_meta and not is_table:
        problem = "it is on the meta device, and only a table's values can be drawn. Make it a remote.Parameter"
    if problem:
        raise InvalidArgument(f"{quoted(name)} cannot be offloaded: {problem}.")


def _become(weight: nn.Parameter, resident: Parameter) -> None:
    """The object stays the same, so that ties hold and an optimizer that has it already steps it."""
    swap_storage(weight, resident)
    vars(weight).update(vars(resident))
    weight.__class__ = Parameter


def _initialize(module: nn.Module) -> None:
    assert isinstance(module, _TABLES)
    if all(type(module).reset_parameters is not kind.reset_parameters for kind in _TABLES):
        module.reset_parameters()
    elif module.padding_idx is not None:
        module.weight[module.padding_idx] = 0
