"""Trains the recommender under torchrun, with its item table sharded by rows in TorchRec."""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchrec
from torch import Tensor, distributed
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward
from torch.distributed.tensor import DTensor, Shard
from torch.nn.functional import normalize
from torch.utils.data import DataLoader
from torchrec.distributed import sharding_plan
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from hyperfuse.distributed import BalancedBatchSampler, mean_over_ranks
from hyperfuse.retrieval import sampled_softmax_loss, top_k
from interactions import Histories, add_log_options, read_histories
from recommender import LONGEST, NEGATIVES, Batch, Recommender, make_batch

DIM, BATCH_USERS, TOP = 64, 32, 10


class ShardedRecommender(Recommender):
    """No rank has the whole table, so the loss gets the rows that TorchRec has looked up."""

    def __init__(self, item_count: int) -> None:
        super().__init__(1, LONGEST, dim=DIM)
        del self.items
        self.item_count = item_count
        table = torchrec.EmbeddingConfig(
            item_count,
            DIM,
            "table",
            feature_names=["item"],
            weight_init_min=-0.03,
            weight_init_max=0.03,
        )
        self.tables = torchrec.EmbeddingCollection([table], device=torch.device("meta"))

    def look_up(self, *items: Tensor) -> tuple[Tensor, ...]:
        """Makes one exchange for all. TorchRec needs as many lists on every rank."""
        counts = [len(each) for each in items]
        lengths = torch.tensor(counts, device=items[0].device)
        lists = torchrec.KeyedJaggedTensor(["item"], torch.cat(items), lengths=lengths)
        rows: Tensor = self.tables(lists)["item"].values()
        return rows.split_with_sizes(counts)

    def forward(self, batch: Batch) -> Tensor:
        """Returns each row's loss."""
        others = torch.randint(self.item_count, (NEGATIVES,), device=batch.items.device)
        seen, positives, negatives = self.look_up(batch.items, batch.next_items, others)
        return sampled_softmax_loss(
            self.encode_rows(seen, batch),
            negatives,
            batch.next_items,
            None,
            positives=positives,
            table_ids=others,
            normalize=True,
            reduction="none",
        )


def shard(item_count: int, device: torch.device) -> tuple[Any, Any]:
    """Returns the model, whose other weights are under DDP, and the optimiser of both."""
    model = ShardedRecommender(item_count)
    _apply_optimizer_in_backward(torch.optim.Adagrad, model.tables.parameters(), {"lr": 0.03})
    by_rows = sharding_plan.construct_module_sharding_plan(
        model.tables, {"table": sharding_plan.row_wise()}, device_type=device.type
    )
    shared = DistributedModelParallel(model, device=device, plan=ShardingPlan({"tables": by_rows}))
    dense = dict(in_backward_optimizer_filter(shared.named_parameters()))
    adam = KeyedOptimizerWrapper(dense, partial(torch.optim.Adam, lr=3e-3, betas=(0.9, 0.98)))
    return shared, CombinedOptimizer([shared.fused_optimizer, adam])


@torch.no_grad()
def hit_rate(shared: Any, histories: Histories, device: torch.device) -> float:
    """Every rank searches its own rows for every user's held-out item."""
    model, hits = shared.eval().module, 0
    (own,) = shared.state_dict()["tables.embeddings.table.weight"].local_shards()
    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    shape = torch.Size([histories.item_count, DIM])
    table = DTensor.from_local(
        normalize(own.tensor), mesh, [Shard(0)], shape=shape, stride=(DIM, 1)
    )
    for users in torch.arange(len(histories.items)).split(256):
        batch = make_batch(histories, users.tolist(), LONGEST, held_out=True, device=device)
        last = batch.offsets[1:] - 1
        _, found = top_k(model.encode_rows(*model.look_up(batch.items), batch)[last], table, TOP)
        hits += int((found == batch.next_items[last, None]).sum())
    return hits / len(histories.items)


def train(histories: Histories, folder: Path, epochs: int, device: torch.device) -> None:
    is_first = distributed.get_rank() == 0
    shared, optimizer = shard(histories.item_count, device)

    def state() -> dict[str, Any]:
        return {"model": shared.state_dict(), "optimizer": optimizer.state_dict()["state"]}

    def report(text: str) -> None:
        quality = hit_rate(shared, histories, device)
        if is_first:
            print(f"{text}: HR@{TOP} {quality:.4f}", flush=True)

    # A checkpoint has its `.metadata` only once it is whole.
    done = max((int(path.parent.name[6:]) for path in folder.glob("epoch-*/.metadata")), default=0)
    if done:
        optimizer.init_state()
        load(found := state(), checkpoint_id=folder / f"epoch-{done}")
        shared.load_state_dict(found["model"])
        optimizer.load_state_dict({"state": found["optimizer"]})
        report(f"resumed after epoch {done}")
    lengths = [min(len(items) - 2, LONGEST) for items in histories.items]
    sampler = BalancedBatchSampler(lengths, BATCH_USERS, dim=DIM)
    collate = partial(make_batch, histories, longest=LONGEST, held_out=False, device=device)
    users: Any = range(len(lengths))
    for epoch in range(done + 1, epochs + 1):
        sampler.set_epoch(epoch)
        torch.manual_seed(epoch * distributed.get_world_size() + distributed.get_rank())
        shared.train()
        losses = []
        for batch in DataLoader(users, batch_sampler=sampler, collate_fn=collate):
            loss = mean_over_ranks(shared(batch))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        save(state(), checkpoint_id=folder / f"epoch-{epoch}")
        report(f"epoch {epoch}, loss {torch.stack(losses).mean():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", type=Path, help="MovieLens's ratings, or CSV with user, item and time"
    )
    parser.add_argument(
        "folder", type=Path, help="for the checkpoints; it resumes from the last one there"
    )
    add_log_options(parser)
    parser.add_argument("--epochs", type=int, default=10, help="those of earlier runs included")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs: expected at least 1, got {args.epochs}")
    if not distributed.is_torchelastic_launched():
        parser.error("expected to run under torchrun")
    try:
        histories = read_histories(args.file, args.time_format, args.columns)
    except (OSError, ValueError) as error:
        parser.error(f"{args.file}: {error}")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    distributed.init_process_group(distributed.get_default_backend_for_device(device))
    torch.manual_seed(distributed.get_rank())
    train(histories, args.folder, args.epochs, device)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
