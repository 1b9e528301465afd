"""From a log of clicks to a trained and served recommender. docs/tutorials explains each step."""

# %% imports
import random
from collections import defaultdict

import torch
from torch import Tensor, nn

from hyperfuse import jagged
from hyperfuse.nn import HSTULayer, HSTUStack

device = "cuda" if torch.cuda.is_available() else "cpu"
random.seed(0)
torch.manual_seed(0)

# %% log
USERS, SHELVES, SHELF_SIZE = 1000, 20, 5
ITEMS = SHELVES * SHELF_SIZE

log = []  # user, item, Unix time
for user in range(USERS):
    now = 1_700_000_000
    for _ in range(random.randint(1, 5)):  # A visit browses one shelf.
        now += random.randint(1, 9) * 86400
        shelf = random.randrange(SHELVES)
        for _ in range(random.randint(4, 9)):
            now += random.randint(5, 120)
            log.append((user, shelf * SHELF_SIZE + random.randrange(SHELF_SIZE), now))

Clicks = list[tuple[int, int]]  # item, time
histories: dict[int, Clicks] = defaultdict(list)
for user, item, time in sorted(log, key=lambda click: click[2]):
    histories[user].append((item, time))


# %% batch
def pack(sequences: list[Clicks]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the items and the times end to end, and where each sequence starts."""
    rows = torch.tensor([click for each in sequences for click in each], device=device)
    lengths = torch.tensor([len(each) for each in sequences], device=device)
    return rows[:, 0], rows[:, 1], jagged.lengths_to_offsets(lengths)


print("offsets:", pack([histories[0][:4], histories[1][:2], histories[2][:3]])[2].tolist())

# %% model
DIM, CANDIDATES = 64, 20


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ITEMS, DIM)
        self.stack = HSTUStack(
            HSTULayer(DIM, heads=2, qk_dim=32, v_dim=32, max_seq_len=64) for _ in range(2)
        )
        self.score = nn.Linear(DIM, 1)

    def forward(self, sequences: list[Clicks], **options: object) -> Tensor:
        """Returns `[sequences, CANDIDATES]`, the scores of the items that end each sequence."""
        items, times, offsets = pack(sequences)
        rows = self.stack(
            self.embedding(items),
            offsets,
            times,
            num_targets=torch.full([len(sequences)], CANDIDATES, device=device),
            targets_only=len(sequences) * CANDIDATES,
            **options,
        )
        scores: Tensor = self.score(rows)
        return scores.view(-1, CANDIDATES)


def with_candidates(clicks: Clicks) -> Clicks:
    """The last click becomes the first candidate, and random items are the others."""
    *history, (clicked, now) = clicks
    others = random.sample(range(ITEMS), CANDIDATES - 1)
    return history + [(item, now) for item in (clicked, *others)]


# %% train
model = Ranker().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
for step in range(1, 301):
    # Each history is cut at random, and always before its last click, which is held out.
    sampled = random.sample([*histories.values()], 64)
    scores = model([with_candidates(each[: random.randrange(2, len(each))]) for each in sampled])
    loss = -scores.log_softmax(1)[:, 0].mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.2f}")

model.eval().requires_grad_(False)
scores = model([with_candidates(each) for each in histories.values()])
hit_rate = (scores.topk(3).indices == 0).any(1).float().mean()
print(f"the held-out click is in the top 3 for {hit_rate:.0%} of users; guessing gives 15%")

# %% serve
cache = model.stack.new_cache(pages=100, page_size=16)


def serve(user: int, history: Clicks, candidates: Clicks) -> Tensor:
    """Scores the candidates, and computes only those clicks that the cache lacks."""
    (kept,) = cache.lengths([user])
    new = history[kept:]
    print(f"user {user}: {kept} clicks from the cache, and {len(new)} new")
    with cache.extend([user], [len(new)]) as (page_table, cached_lengths):
        paging = {"cache": cache, "page_table": page_table, "cached_lengths": cached_lengths}
        scores: Tensor = model([new + candidates], **paging)
    return scores[0]


history = histories[0]
candidates = [(item, history[-1][1] + 30) for item in range(0, ITEMS, SHELF_SIZE)]
serve(0, history[:-2], candidates)
served = serve(0, history, candidates)  # The user has clicked twice more.

torch.testing.assert_close(served, model([history + candidates])[0], atol=1e-3, rtol=1e-3)
print(f"browsing shelf {history[-1][0] // SHELF_SIZE}, recommended shelf {served.argmax()}")
