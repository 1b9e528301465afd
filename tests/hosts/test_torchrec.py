"""The example with a sharded item table, on the real TorchRec and CPU processes."""

import random
import re

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from manual import ROOT
from programs import run_program


def test_it_trains_and_resumes_on_another_number_of_ranks(tmp_path):
    """Each item is followed by the next. The last batch has one user, so a rank is idle."""
    draw, log = random.Random(0), tmp_path / "log.csv"
    rows = [
        f"{user},{(start + step) % 101},{10**9 + 60 * step}"
        for user in range(129)
        for start in [draw.randrange(101)]
        for step in range(draw.choice([5, 8, 60]))
    ]
    log.write_text("\n".join(["user,item,time", *rows]))

    def run(ranks, epochs):
        script = ROOT / "examples" / "recommend" / "train_sharded.py"
        done = run_program(script, log, tmp_path / "run", f"--epochs={epochs}", ranks=ranks)
        assert done.returncode == 0, done.stderr
        return [
            [*map(float, re.findall(pattern, done.stdout))]
            for pattern in (r"loss ([\d.]+)", r"HR@10 ([\d.]+)")
        ]

    def optimizer_state(epoch):
        dcp_to_torch_save(tmp_path / "run" / f"epoch-{epoch}", tmp_path / f"{epoch}.pt")
        return torch.load(tmp_path / f"{epoch}.pt")["optimizer"]

    losses, hit_rates = run(2, 2)
    (later_loss,), (resumed, later) = run(3, 3)
    assert losses[0] > losses[1] > later_loss
    assert resumed == hit_rates[1] > 0.2
    assert later > 0.8
    before, after = optimizer_state(2), optimizer_state(3)
    assert {int(each["step"]) for each in after.values() if "step" in each} == {15}
    (earlier,), (now,) = (x["tables.embeddings.table.weight"].values() for x in (before, after))
    assert (now >= earlier).all()  # Adagrad's sums.
    assert earlier.all()
