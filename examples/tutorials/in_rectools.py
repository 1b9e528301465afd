"""The one line for RecTools' HSTUModel."""

# %% script
import pandas as pd
import torch
from rectools.dataset import Dataset
from rectools.models import HSTUModel

from compare import compare
from hyperfuse.integrations.rectools import convert

clicks = [(user, (user + day) % 30, day, 1) for user in range(20) for day in range(10)]
log = pd.DataFrame(clicks, columns=["user_id", "item_id", "datetime", "weight"])
dataset = Dataset.construct(log.assign(datetime=pd.to_datetime(log["datetime"], unit="D")))
model = HSTUModel(n_factors=32, epochs=1, relative_time_attention=False).fit(dataset)


def scores() -> torch.Tensor:
    return torch.tensor(model.recommend([0, 1], dataset, k=5, filter_viewed=True)["score"])


before = scores()

convert(model)  # The one line. It also works before `fit`.

compare(scores, before)
