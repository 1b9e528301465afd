"""The programs in examples/."""

import gzip
import io
import os
import random
import re
import subprocess
import sys
from datetime import datetime, timezone
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from programs import run_program

EXAMPLES = Path(__file__).parents[3] / "examples"
pytestmark = pytest.mark.large

# user, item, time; not in order.
ROWS = [(7, 30, 1700000000), (8, 10, 1000000000), (7, 10, 1600000000), (7, 20, 1650000000),
        (8, 20, 1000003600), (9, 10, 1000000000), (8, 40, 1000000060)]  # fmt: skip


@pytest.fixture
def recommend(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "recommend")
    return import_module


def lines(template, date="%s"):
    def when(time):
        return time if date == "%s" else datetime.fromtimestamp(time, timezone.utc).strftime(date)

    return "".join(template.format(user, item, when(time)) + "\n" for user, item, time in ROWS)


CSV = "user,item,time\n"
FILES = {
    "u.data": lines("{}\t{}\t5\t{}"),
    "ratings.dat": lines("{}::{}::4.5::{}"),
    "ratings.csv": "userId,movieId,rating,timestamp\n" + lines("{},{},4.0,{}"),
    "RecBole": "user_id:token\titem_id:token\trating:float\ttimestamp:float\n"
    + lines("{}\t{}\t3\t{}"),
    "spreadsheet": '\ufeffViews, all shops\r\n;;\r\nTIME;"Item ID"; User\r\n;;\r\n'
    + lines('{2};"a;{1}"; {0}\r\n\r'),
    "a last column": "user,item,rating,time,note\n" + lines("{},{},4,{},seen"),
    "an empty last column": "user,item,rating,time,note\n" + lines("{},{},4,{},"),
    "a comma after each row": CSV + lines("{},{},{},"),
    "a comma after each row, no headings": "Ratings,,,,\n" + lines("{},{},4,{},"),
    "non-breaking spaces": CSV + lines("\u00a0{},{}\u00a0,\u00a0{}\u00a0"),
    "spaces, no headings": lines("{}\u00a0, {},4,\u00a0{}"),
    "spaces in the first row": lines("{},{},4,{}").replace(",", "\u00a0,", 1),
    "quotes, no headings": lines('"{}","{}","4","{}"'),
    "milliseconds": CSV + lines("{},{},{}250"),
    "ISO dates": CSV + lines("{},{},{}", "%Y-%m-%dT%H:%M:%SZ"),
    "day first": CSV + lines("{},{},{}", "%d.%m.%Y %H:%M:%S"),
    "month first": CSV + lines("{},{},{}", "%m/%d/%Y %I:%M:%S %p"),
    "month names": CSV + lines('{},{},"{}"', "%b %d, %Y %H:%M:%S"),
}


@pytest.mark.parametrize("kind", FILES)
def test_every_layout_gives_the_same_histories(recommend, tmp_path, kind):
    path = tmp_path / "data"
    path.write_bytes(FILES[kind].encode())
    histories = recommend("interactions").read_histories(path)
    assert [items.tolist() for items in histories.items] == [[1, 2, 0], [1, 3, 2]]
    assert histories.times[1].tolist() == [1000000000, 1000000060, 1000003600]
    assert histories.item_count == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a line that names user, item and time columns"),
        ("a,b,c\n1,2,3\n", "got 'a,b,c' at the top"),
        ("visitor,sku,time,qty\n" + "1,2,1700000000,1\n" * 3, "user, item and time.*got 'visitor,"),
        ("1,2,,1700000000\n" + "1,2,5,1700000000\n" * 3, "got '1,2,,1700000000'"),
        (CSV, "expected a user with at least 3 items"),
        ("user,item,date,time\n", r"expected one time column, got \['date', 'time'\]"),
        ("user,item,date,ts\n", r"expected one time column, got \['date', 'ts'\]. Give --columns"),
        (lines("A{},B0{},5.0,{}"), "Give --columns USER,ITEM,TIME"),
        (CSV + "1,1,5\nNA,2,6\n", "line 3: expected the user, got 'NA'"),
        (CSV + lines("{},{},{}")[:-3], "as if the file were cut off"),
        (CSV + lines("{},{},{}", "%Y-%m-%d %H:%M:%S")[:-4], "as if the file were cut off"),
        (CSV + "1,1,5\n\n1,,6\n", "line 4: expected the item, got nothing"),
        (CSV + "1,1,5\n1,2,6\n1,3,soon\n", "line 4: expected Unix seconds or a date.*got 'soon'"),
        (CSV + "1,1,45010.5\n" * 3, "got a spreadsheet's day, '45010.5'"),
        (CSV + "1,1,01/02/2024\n" * 3, "expected --time-format, as the day of '01/02/2024'"),
    ],
)
def test_a_bad_file_gets_a_message(recommend, tmp_path, text, message):
    path = tmp_path / "data"
    path.write_text(text)
    with pytest.raises(ValueError, match=message):
        recommend("interactions").read_histories(path)


PUBLISHED = {
    "amazon2014.csv": (lines("A{},B0{},5.0,{}"), "1,2,4"),
    "amazon2018.csv": (lines("B0{1},A{0},5.0,{2}"), "2,1,4"),
    "amazon.json": (
        lines(
            '{{"reviewerID": "A{}", "asin": "0{}", "reviewTime": "09 9, 2001", '
            '"unixReviewTime": {}}}'
        ),
        None,
    ),
    "amazon.jsonl.gz": (
        lines('{{"asin": "x", "parent_asin": "{1}", "user_id": "{0}", "timestamp": {2}000}}'),
        "user_id,parent_asin,timestamp",
    ),
    "kuairand.csv": (
        "user_id,video_id,date,hourmin,time_ms\n" + lines("{},{},20010909,0,{}123"),
        None,
    ),
    "retailrocket.csv.gz": (
        "timestamp,visitorid,event,itemid\n" + lines("{2}000,{0},view,{1}"),
        None,
    ),
    "by name.csv": ("Report\nwho,what,when\n" + lines("{},{},{}"), "Who, what,3"),
    "by number.csv": ("who,what,when\n" + lines("{},{},{}"), "1,2,3"),
    "log.parquet": (CSV + lines("{},{},{}"), None),
    "dates.parquet": (CSV + lines("{},{},{}", "%Y-%m-%d %H:%M:%S"), None),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_data_sets_as_they_are_published(recommend, tmp_path, name):
    path, (text, columns) = tmp_path / name, PUBLISHED[name]
    if path.suffix == ".parquet":
        pd.read_csv(io.StringIO(text), parse_dates=["time"] * ("dates" in name)).to_parquet(path)
    else:
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    histories = recommend("interactions").read_histories(path, columns=columns)
    assert [items.tolist() for items in histories.items] == [[1, 2, 0], [1, 3, 2]]
    assert histories.times[1].tolist() == [1000000000, 1000000060, 1000003600]


def test_a_request_that_comes_again_gets_its_own_scores(recommend):
    module = recommend("scorer")
    items = [torch.arange(9) + user for user in range(2)]
    histories = recommend("interactions").Histories(items, [each * 60 for each in items], 50)
    scorer = module.Scorer(module.Recommender(50, module.LONGEST), 20).eval().requires_grad_(False)
    requests = [*module.requests(histories)]
    for request in (*requests[:9], requests[8], requests[2], *requests[7:]):
        assert_close(
            scorer.answer(request, scorer)[0], scorer.recompute(request), atol=1e-3, rtol=0
        )
    last = requests[-1]
    new = last._replace(user=7, history=last.history[:3])
    with scorer.cache.extend([7, last.user], [3, 0]) as paging:
        candidates = torch.from_numpy(last.candidates).expand(2, -1)
        scores = scorer(torch.from_numpy(new.history), torch.tensor([0, 3, 3]), candidates, *paging)
    assert_close([*scores], [*map(scorer.recompute, (new, last))], atol=1e-3, rtol=0)


def test_only_evaluation_sees_the_last_item(recommend):
    histories = recommend("interactions").Histories([torch.arange(9)], [torch.arange(9) * 10], 9)
    make_batch = recommend("recommender").make_batch
    training, held_out = (
        make_batch(histories, [0], 3, held_out=each, device="cpu") for each in (False, True)
    )
    assert [each.tolist() for each in training] == [
        [4, 5, 6],
        [40, 50, 60],
        [5, 6, 7],
        [50, 60, 70],
        [0, 3],
    ]
    assert held_out.next_items.tolist() == [6, 7, 8]


def test_the_plain_recommender_is_the_same_model(recommend, sampler):
    module = recommend("recommender")
    items = [torch.arange(length) % 50 for length in (3, 90, 40)]
    times = [sampler.timestamps(len(each)).cpu() for each in items]
    histories = recommend("interactions").Histories(items, times, 50)
    batch = module.make_batch(histories, [0, 1, 2], 60, held_out=False, device=sampler.device)
    results = []
    for plain in (False, True):
        torch.manual_seed(0)
        model = module.Recommender(50, 60, plain=plain).to(sampler.device)
        model.eval()  # The two draw different dropout masks.
        loss = model(batch)
        results.append((loss, *torch.autograd.grad(loss, list(model.parameters()))))
    for ours, plain in zip(*results, strict=True):
        assert_close(ours, plain, rtol=0, atol=1e-3 * float(plain.detach().abs().max()))


def hit_rates(path, tmp_path, *options, ranks=0):
    curve = tmp_path / "curve.png"
    done = run_program(
        EXAMPLES / "recommend/train.py", path, "--curve", curve, *options, ranks=ranks
    )
    assert done.returncode == 0, done.stderr
    assert curve.read_bytes().startswith(b"\x89PNG")
    return map(float, re.findall(r"HR@10 ([\d.]+)", done.stdout))


def test_the_recommender_learns_a_rule_under_torchrun(tmp_path):
    # Each item is followed by the next. With 97 users, one rank has none in the last batch.
    draw = random.Random(0)
    starts = [draw.randrange(200) for _ in range(97)]
    rows = (
        f"{user},{(start + i) % 200},{60 * i}\n"
        for user, start in enumerate(starts)
        for i in range(30)
    )
    path = tmp_path / "data.csv"
    path.write_text(CSV + "".join(rows))
    popular, model = hit_rates(path, tmp_path, "--epochs=15", "--device=cpu", ranks=2)
    assert popular < 0.2
    assert model > 0.9


@pytest.mark.skipif(
    "MOVIELENS_100K" not in os.environ, reason="needs MOVIELENS_100K, the path of its ratings"
)
def test_the_recommender_beats_the_most_popular_twice_on_movielens(tmp_path):
    popular, model = hit_rates(os.environ["MOVIELENS_100K"], tmp_path)
    assert model >= 2 * popular > 0


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A log in which 6 users come and go, and weights for it."""
    tmp_path = tmp_path_factory.mktemp("trained")
    draw = random.Random(0)
    rows = (f"{i // 9 % 6 if i % 2 else 0},{draw.randrange(20)},{60 * i}\n" for i in range(600))
    (log := tmp_path / "log.csv").write_text(CSV + "".join(rows))
    [*hit_rates(log, tmp_path, "--epochs=2", "--device=cpu", "--save", tmp_path / "weights.pt")]
    return log, tmp_path / "weights.pt"


def test_serving_evicts_and_agrees_with_recomputing(best_device, trained):
    done = run_program(
        EXAMPLES / "recommend/serve.py", *trained, "--pages=8", "--device", best_device
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "594 requests of 200 candidates" in done.stdout
    assert 50 < float(re.search(r"hit rate: ([\d.]+)%", done.stdout)[1]) < 95
    done = run_program(EXAMPLES / "recommend/serve.py", trained[0], trained[0])
    assert "weights: expected train.py's for the 20 items of this log" in done.stderr


def test_the_packaged_recommender_runs_without_python(best_device, trained, tmp_path):
    folder, program = tmp_path / "package", tmp_path / "replay"
    done = run_program(
        EXAMPLES / "recommend/package.py", *trained, folder, "--pages=8", "--device", best_device
    )
    assert done.returncode == 0, done.stderr
    build = ["sh", EXAMPLES / "recommend/build_replay.sh", program]
    subprocess.run(build, env=os.environ | {"PYTHON": sys.executable}, check=True)
    assert "libpython" not in subprocess.check_output(["ldd", program], text=True)
    assert "594 of 594 requests" in subprocess.check_output([program, folder], text=True)


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("7\t1\t2\t30\n7\t2\t4.5\t10\n7\t3\t5\t20\n", None),
        ("Ratings\nTime;Stars;User;Item\n30;2;7;1\n10;4,5;7;2\n\n20;5;7;3\n", None),
        ("a,b,c,d\n2,7,1,30\n4.5,7,2,10\n5,7,3,20\n", "b,c,d,a"),
    ],
)
def test_ratings_follow_their_items(recommend, tmp_path, text, columns):
    read, path = recommend("interactions").read_histories, tmp_path / "log"
    path.write_text(text)
    assert read(path, None, columns, with_ratings=True).ratings[0].tolist() == [4.5, 5, 2]
    path.write_text(text.replace("5", "7"))
    with pytest.raises(ValueError, match=r"line \d: expected 0 to 5 stars, got '7'"):
        read(path, None, columns, with_ratings=True)


def test_auc_counts_a_tie_as_half(recommend):
    scores, is_liked = torch.tensor([1.0, 2, 2, 3]), torch.tensor([False, False, True, True])
    assert recommend("rank").auc(scores, is_liked) == 3.5 / 4


@pytest.mark.skipif(
    "MOVIELENS_100K" not in os.environ, reason="needs MOVIELENS_100K, the path of its ratings"
)
def test_the_ranker_beats_popularity_and_serves_the_same_scores(best_device, tmp_path):
    options = "--epochs=2", "--device", best_device, "--export", tmp_path / "ranker.pt2"
    done = run_program(EXAMPLES / "recommend/rank.py", os.environ["MOVIELENS_100K"], *options)
    assert done.returncode == 0, done.stdout + done.stderr
    popular, model = map(float, re.findall(r"AUC ([\d.]+)", done.stdout))
    assert model > popular + 0.02
    assert "hyperfuse.jagged_concat" in str(torch.export.load(tmp_path / "ranker.pt2"))


def test_the_recommender_never_overwrites(tmp_path):
    (path := tmp_path / "curve.png").write_text("earlier")
    done = run_program(EXAMPLES / "recommend/train.py", path, "--curve", path)
    assert "--curve: expected a new file" in done.stderr
    assert path.read_text() == "earlier"


@pytest.mark.parametrize("ranks", [0, 2])
def test_the_language_model_follows_its_plain_version(ranks):
    options = ["--steps=40", "--dim=64", *["--device=cpu"][:ranks]]
    done = run_program(EXAMPLES / "train_mhc/train.py", *options, ranks=ranks)
    assert done.returncode == 0, done.stderr
    curve = [
        (float(a), float(b))
        for a, b in re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", done.stdout, re.M)
    ]
    assert curve[-1][0] < 0.7 * curve[0][0]
    assert max(abs(ours - plain) for ours, plain in curve) < 2e-3


def test_a_trained_model_is_unchanged_by_mhc_and_then_learns(tmp_path):
    pytest.importorskip("transformers")
    arguments = EXAMPLES / "add_mhc/finetune.py", EXAMPLES.parent / "LICENSE", tmp_path / "tuned"
    done = run_program(*arguments, "--steps=2")
    if "--model: expected a folder or a name on the hub" in done.stderr:
        pytest.skip("needs HuggingFaceTB/SmolLM2-135M from the Hugging Face hub")
    assert done.returncode == 0, done.stderr
    said = {name: value.strip() for name, value in re.findall(r"^(.+?):(.*)$", done.stdout, re.M)}
    assert float(said["largest change of a logit, as a share of the largest"]) < 1e-4
    assert said["with mHC"] == said["original"]
    before, after = map(float, re.findall(r"[\d.]+", said["held-out loss, mHC"]))
    assert after < before
    assert float(said["held-out loss, reloaded"]) == after
    assert "plain residuals" in (tmp_path / "tuned/losses.svg").read_text(encoding="utf-8")
    assert "folder: expected a new one" in run_program(*arguments).stderr
