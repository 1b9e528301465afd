"""Fits RecTools' HSTUModel on the CPU, on its own layers and loss and on ours."""

import argparse
import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from pytorch_lightning import Trainer, seed_everything
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import HSTUModel
from rectools.models.nn.transformers import hstu as host

from hyperfuse.integrations.rectools import STULayers, convert, rank
from interactions import Histories, add_log_options, read_histories


def as_table(histories: Histories) -> pd.DataFrame:
    lengths = torch.tensor([len(each) for each in histories.items])
    return pd.DataFrame(
        {
            Columns.User: torch.repeat_interleave(lengths).numpy(),
            Columns.Item: torch.cat(histories.items).numpy(),
            Columns.Datetime: pd.to_datetime(torch.cat(histories.times).numpy(), unit="s"),
            Columns.Weight: 1.0,
        }
    )


def quiet_trainer(epochs: int) -> Any:
    off = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(max_epochs=epochs, accelerator="cpu", enable_model_summary=False, **off)


def layer_seconds(model: Any) -> float:
    """The layers' forward and backward over one epoch's batches: the least of three times."""
    backbone, calls = model.torch_model.train(), []
    layers = backbone.transformer_layers
    keep = layers.register_forward_pre_hook(
        lambda _, args, kwargs: calls.append((args, kwargs)), with_kwargs=True
    )
    with keep, torch.no_grad():
        for batch in model.data_preparator.get_dataloader_train():
            backbone.encode_sessions(batch, backbone.item_model.get_all_embeddings())

    def epoch() -> float:
        start = time.perf_counter()
        for (x, *masks), kwargs in calls:
            layers(x.detach().requires_grad_().clone(), *masks, **kwargs).backward(x)
        return time.perf_counter() - start

    return min(epoch() for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", type=Path, help="MovieLens's ratings, or CSV with user, item and time"
    )
    add_log_options(parser)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--length", type=int, default=200, help="of a session")
    parser.add_argument("--factors", type=int, default=50)
    parser.add_argument("--heads", type=int, default=1)
    args = parser.parse_args()
    try:
        log = as_table(read_histories(args.file, args.time_format, args.columns))
    except (OSError, ValueError) as error:
        parser.error(f"{args.file}: {error}")
    last = log.groupby(Columns.User).tail(1)
    past = Dataset.construct(log.drop(last.index))

    for name, kind in ("RecTools", host.STULayers), ("hyperfuse", STULayers):
        seed_everything(0, verbose=False)
        model = HSTUModel(
            session_max_len=args.length,
            n_factors=args.factors,
            n_heads=args.heads,
            lr=0.01,
            get_trainer_func=quiet_trainer,
            get_trainer_func_kwargs={"epochs": args.epochs},
            recommend_torch_device="cpu",
        )
        start = time.perf_counter()
        convert(model, kind).fit(past)
        seconds = time.perf_counter() - start
        hit_rate = (rank(model, past, last) <= 10).mean()
        layers = f"layers {layer_seconds(model):.3f} s an epoch"
        print(f"{name}: fit {seconds:.1f} s, {layers}, HR@10 {hit_rate:.3f}")


if __name__ == "__main__":
    main()
