import torch
from common import RESUMES, ROWS, compare, placed, seed, weights
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

FEATURES = {"users": ["user"], "products": ["clicked", "bought"]}


def batch(step):
    generator = torch.Generator().manual_seed(step)
    lengths = torch.randint(4, (3 * 16,), generator=generator)
    ids = torch.randint(ROWS, (int(lengths.sum()),), generator=generator)
    sparse = KeyedJaggedTensor.from_lengths_sync(["user", "clicked", "bought"], ids, lengths)
    return torch.randn(16, 5, generator=generator), sparse, torch.rand(16, 1, generator=generator).round()


def train(way):
    seed()
    tables = [EmbeddingBagConfig(ROWS, 8, name, feature_names=features) for name, features in FEATURES.items()]
    model = placed(DLRM(EmbeddingBagCollection(tables), 5, [8], [16, 1]), way)
    before, optimizer = weights(model), torch.optim.Adagrad(model.parameters(), lr=0.1, eps=1e-3)
    if RESUMES:
        for each, state in zip([model, optimizer], torch.load(f"{way}.pt"), strict=True):
            each.load_state_dict(state)
    for step in range(5 * RESUMES, 5 * RESUMES + 5):
        dense, sparse, labels = batch(step)
        torch.nn.functional.binary_cross_entropy_with_logits(model(dense, sparse), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save([model.state_dict(), optimizer.state_dict()], f"{way}.pt")
    return before, weights(model)


compare(train)
