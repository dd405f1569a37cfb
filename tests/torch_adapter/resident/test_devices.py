"""A model on the GPU, where there is one, whose tables are on a server with each back end."""

import secrets

import pytest
import torch
from support.models import ids, new_model, values
from support.tables import tidy_client

import lossd.client.torch as remote


@pytest.fixture(params=["cpu", "device"])
def device_client(request, tcp_server, device_server):
    with tidy_client((tcp_server if request.param == "cpu" else device_server).address, secrets.token_hex(4)) as client:
        yield client


def train(model, optimizer, where):
    """In mixed precision, with an overflow in a table's gradient at the second step."""
    scaler, losses = torch.amp.GradScaler(where, init_scale=2.0**8), []
    for step in range(5):
        optimizer.zero_grad()
        with torch.autocast(where, torch.float16):
            losses.append(loss := model(batch := ids(step).to(where)))
        scaler.scale(loss + (1e38 if step == 1 else 0) * model.users(batch).sum()).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**7
    return torch.stack(losses), {name: each.cpu() for name, each in values(model).items()}


@pytest.mark.parametrize("moves_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(torch.optim.AdamW, {}), (torch.optim.AdamW, {"fused": True}), (remote.RowWiseAdagrad, {})],
    ids=["AdamW", "fused AdamW", "RowWiseAdagrad"],
)
def test_it_trains_under_grad_scaler_as_with_local_tables(device_client, real_gpu, kind, options, moves_first):
    where = "cuda" if real_gpu else "cpu"
    local, model = new_model(dtype=torch.float32).to(where), new_model(dtype=torch.float32)
    model = remote.offload(model.to(where) if moves_first else model, client=device_client).to(where)
    ours, theirs = (train(each, kind(each.parameters(), lr=0.1, **options), where) for each in (model, local))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)

    fresh = new_model(seed=1, dtype=torch.float32).to(where)
    fresh.load_state_dict(model.state_dict())
    torch.testing.assert_close(fresh.state_dict(), local.state_dict(), rtol=1e-4, atol=1e-4)
