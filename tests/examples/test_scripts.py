import re
from unittest import mock

import hashed_ids
import movielens
import next_item
import numpy as np
import pytest
import rebalance
import sharding_tour
import torch
import two_tower
from ratings import Ratings

from tests.examples import ROOT, launch, printed


def test_the_demo_shards_both_tables_shows_progress_and_ends_on_a_good_auroc(tmp_path):
    output = launch(tmp_path, ROOT / "examples/movielens.py")
    assert re.search(r"^user +671 x 16 .* row_wise +0,1 ", output, re.MULTILINE)
    assert re.search(r"^film +9,066 x 16 .* row_wise +0,1 ", output, re.MULTILINE)
    assert "Epoch 1: 100%" in output
    assert float(re.search(r"Validation AUROC: (\S+)\n$", output)[1]) >= 0.77
    assert re.search(r"saved model, in one process: (\S+)\nValidation AUROC: \1\n$", output)
    assert not re.search("Warning|site-packages", output)
    assert list(tmp_path.iterdir()) == []


def test_the_demo_trains_on_the_file_that_it_is_given(ranks, tmp_path):
    lines = [f"{user}::{10 * film}::{5 if film % 2 else 1}::0\n" for user in range(1, 31) for film in range(1, 21)]
    (tmp_path / "ratings.dat").write_text("".join(lines))
    output, _ = ranks(2).run(printed, tmp_path, movielens.main, ["--data=ratings.dat", "--batch-size=16"])
    assert re.search(r"user +30 x 16 .*\nfilm +20 x 16 ", output)
    assert output.endswith("Validation AUROC: 1.000\n")


@pytest.mark.parametrize("example", [movielens, two_tower])
def test_a_bad_file_is_a_usage_error(example, tmp_path, capsys):
    with pytest.raises(SystemExit):
        example.main(["--data", str(tmp_path / "absent.csv")])
    assert "absent.csv: No such file" in capsys.readouterr().err


def test_two_towers_beat_popularity_and_serve_from_the_plain_module(ranks, tmp_path):
    output, _ = ranks(2).run(printed, tmp_path, two_tower.main, ["--epochs=2", "--output=model.ckpt"])
    assert re.search(r"film +9,067 x 32 .* row_wise +0,1 ", output)
    model, baseline = map(float, re.search(r"Recall@20: (\S+) \(most popular films: (\S+)\)", output).groups())
    assert model > baseline > 0.1
    liked, recommended = (part.split("\n  ")[1:] for part in output.split("Someone who liked")[1].split("\nmay also"))
    assert len(liked) == len(recommended) == 5
    assert not set(liked) & set(map(str.strip, recommended))
    assert [path.name for path in tmp_path.iterdir()] == ["model.ckpt"]
    served = two_tower.TwoTower.load_from_checkpoint(tmp_path / "model.ckpt")
    assert type(served.film) is torch.nn.Embedding
    assert served.film.weight.shape == (9067, 32)
    assert not served.film.weight[two_tower.PADDING].any()


def next_item_figures(output):
    return re.findall(r"@10: (\S+) \(most popular films: (\S+)\)", output)


@pytest.mark.slow
def test_next_item_beats_popularity(ranks, tmp_path):
    output, _ = ranks(2).run(printed, tmp_path, next_item.main, ["--epochs=2"])
    assert re.search(r"film +9,067 x 32 .* row_wise +0,1 ", output)
    assert [float(model) > float(baseline) > 0 for model, baseline in next_item_figures(output)] == [True, True]


def next_item_on_the_first_films(argv):
    ratings = next_item.load_ratings()
    kept = ratings.film < 400
    kept &= np.bincount(ratings.user[kept], minlength=ratings.user_count)[ratings.user] > 10
    users, user = np.unique(ratings.user[kept], return_inverse=True)
    few = Ratings(user, ratings.film[kept], ratings.stars[kept], len(users), ratings.titles[:400], ratings.time[kept])
    with mock.patch.object(next_item, "load_ratings", lambda: few):
        next_item.main(argv)


def test_next_item_gives_the_same_figures_on_one_and_two_ranks(ranks, tmp_path):
    one, two = (
        next_item_figures(ranks(size).run(printed, tmp_path, next_item_on_the_first_films, [f"--devices={size}"])[0])
        for size in (1, 2)
    )
    assert one == two and len(one) == 2 and all(float(model) > 0 for model, _ in one)


@pytest.mark.slow
def test_hashed_ids_prints_both_figures_at_the_same_memory(ranks, tmp_path):
    output, _ = ranks(2).run(printed, tmp_path, hashed_ids.main, [])
    figures = re.search(r"Keyed, 2,048 slots: AUROC (\S+)\nModulo, 2,256 rows: AUROC (\S+)\n$", output).groups()
    assert all(0.6 < float(auroc) < 0.8 for auroc in figures)


def test_recall_counts_held_out_films_and_not_padding():
    recommended, held_out = torch.tensor([[1, 2], [3, 4]]), torch.tensor([[2, 5, 6, 7], [4, 3, 0, 0]])
    assert two_tower.recall(recommended, held_out).tolist() == [0.25, 1.0]


def test_the_tour_shows_each_ranks_real_shards_and_one_loss(ranks, tmp_path):
    output, _ = ranks(2).run(printed, tmp_path, sharding_tour.main)
    stops = re.findall(r"(\w+): last loss (\S+)\n  rank 0 holds (.*)\n  rank 1 holds (.*)", output)
    shapes = {name: [re.findall(r"\d+×\d+", held) for held in by_rank] for name, _, *by_rank in stops}
    assert shapes == {
        "table_wise": 2 * [["4096×64", "1024×64"]],
        "row_wise": 2 * [["2048×64", "2048×64", "512×64", "512×64"]],
        "column_wise": 2 * [["4096×32", "4096×32", "1024×32", "1024×32"]],
        "data_parallel": 2 * [["4096×64", "4096×64", "1024×64", "1024×64"]],
    }
    assert sorted(re.findall(r"[a-z]+_[ab]", " ".join(stops[0][2:]))) == sorted(sharding_tour.ROWS)
    assert len({loss for _, loss, *_ in stops}) == 1


def test_rebalancing_parts_the_busy_tables(ranks, tmp_path):
    output, _ = ranks(2).run(printed, tmp_path, rebalance.main)
    before, after = (
        re.findall(r"tables\.(?:clicks|views) .* table_wise +(\d) ", plan) for plan in output.split("After rebalancing")
    )
    assert before == ["0", "0"]
    assert sorted(after) == ["0", "1"]


def test_the_fabric_loop_trains_and_resumes_on_another_world_size(tmp_path):
    script = ROOT / "examples/fabric_loop.py"
    first = launch(tmp_path, script, "--checkpoint=run.ckpt", "--epochs=1")
    assert re.search(r"^film +9,066 x 16 .* row_wise +0,1 ", first, re.MULTILINE)
    second = launch(tmp_path, script, "--checkpoint=run.ckpt", "--epochs=2", "--devices=1")
    assert "Epoch 1" not in second
    assert float(re.search(r"Epoch 2: validation AUROC (\S+)\n$", second)[1]) >= 0.77
    assert not re.search("Warning|site-packages", first + second)
