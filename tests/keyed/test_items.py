"""`set_items` and `top_k` over keys, plain and sharded, and `torch.export`."""

import copy
import io
import random
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from lightning_shard import KeyedEmbedding, KeyedEmbeddingBag, consolidate, load_quantized, top_k
from lightning_shard.scoring import keys as key_scores
from tests.keyed.models import Keyed, as_dict, crowded, hashed, keyed_batch
from tests.models import assert_same, everywhere, fit, train_plainly
from tests.ranks import rank
from tests.whole import calling, gathering, named, small_tiles

PLANS = {
    "row_wise": everywhere("row_wise"),
    "table_wise": everywhere("table_wise"),
    "cached": everywhere("row_wise", storage="host", cache_load_factor=0.3),
}


def vectors(count, width=6, seed=0, most=300):
    generator = torch.Generator().manual_seed(seed)
    return hashed(torch.randint(most, (count,), generator=generator)), torch.randn(count, width, generator=generator)


def quietly(table, keys, rows):
    with warnings.catch_warnings(action="ignore"):
        return table.set_items(keys, rows)


def step(table, optimizer, keys):
    optimizer.zero_grad()
    table(keys).sum().backward()
    with crowded():
        optimizer.step()


# set_items


@pytest.mark.parametrize("seed", range(6))
def test_every_key_is_held_with_its_last_row_or_counted_in_one_call_or_in_chunks(seed):
    draw = random.Random(seed)
    options = {"min_count": draw.choice([1, 3]), "eviction": draw.choice(["lru", "lfu"])}
    whole, chunked = (KeyedEmbedding(32 * (seed + 1), 6, **options) for _ in range(2))
    keys, rows = vectors(draw.choice([0, 1, 90, 400]), seed=seed)
    rejected = quietly(whole, keys, rows)
    for part in torch.arange(len(keys)).split(draw.randint(1, 50)):
        quietly(chunked, keys[part], rows[part])

    expected, held = dict(zip(keys.tolist(), rows, strict=True)), as_dict(whole)
    assert len(held) + rejected == len(expected)
    assert_close(held, {key: expected[key] for key in held}, rtol=0, atol=0)
    assert_close(whole.state_dict(), chunked.state_dict(), rtol=0, atol=0)
    assert_close(whole(whole.items()[0]), whole.items()[1], rtol=0, atol=0)


def test_it_warns_of_keys_without_room_and_evicts_none():
    table = KeyedEmbedding(32, 2)
    assert table.set_items(torch.arange(30), torch.ones(30, 2)) == 0
    with pytest.warns(UserWarning, match="3 of these 5 keys found no room") as caught:
        assert table.set_items(torch.arange(100, 105), torch.ones(5, 2)) == 3
    assert caught[0].filename == __file__
    assert set(as_dict(table)) == {*range(30), 100, 101}


def test_a_forgotten_keys_slot_is_reused_without_its_optimizer_state():
    table = KeyedEmbedding(32, 2, max_idle_steps=1)
    optimizer = torch.optim.Adagrad(table.parameters(), lr=1)
    for keys in (torch.arange(31), *[torch.tensor([99])] * 3):
        step(table, optimizer, keys)
    resumed = torch.optim.Adagrad((twin := copy.deepcopy(table)).parameters(), lr=1)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for own, own_optimizer in ((table, optimizer), (twin, resumed)):
        for key in (500, 7):
            assert own.set_items(torch.tensor([key]), torch.zeros(1, 2)) == 0
        assert set(as_dict(own)) == {99, 500, 7}
        step(own, own_optimizer, torch.tensor([500, 7]))
        assert_close(own(torch.tensor([500, 7])), -torch.ones(2, 2))


def test_a_key_that_is_set_between_forward_and_backward_is_held_once():
    table = KeyedEmbedding(32, 2)
    optimizer = torch.optim.SGD(table.parameters(), lr=1)
    step(table, optimizer, torch.tensor([1]))
    optimizer.zero_grad()
    loss = table(torch.tensor([5])).sum()
    table.set_items(torch.tensor([5]), torch.zeros(1, 2))
    loss.backward()
    with pytest.raises(RuntimeError, match="between a backward pass and the optimizer's step"):
        table.set_items(torch.tensor([6]), torch.zeros(1, 2))
    optimizer.step()
    assert as_dict(table)[5].tolist() == [-1, -1]


def test_bad_items_are_refused_and_change_nothing():
    table = KeyedEmbedding(32, 2, padding_key=0)
    for keys, rows, message in [
        (torch.tensor([1, 2]), torch.ones(3, 2), r"not \(2,\) and \(3, 2\)"),
        (torch.tensor([1]), [[1.0, 1.0]], "and list"),
        (torch.tensor([1.0]), torch.ones(1, 2), "int64"),
        (torch.tensor([1, 0]), torch.ones(2, 2), "`padding_key`"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            table.set_items(keys, rows)
    assert table.set_items(torch.tensor([0]), torch.zeros(1, 2)) == 0 and not as_dict(table)
    with pytest.raises(RuntimeError, match="on_fit_start"):
        KeyedEmbedding(32, 2, device="meta").set_items(torch.tensor([1]), torch.ones(1, 2))


def fill(model, seed=0):
    keys, rows = vectors(150, seed=seed)
    model.rejected = [quietly(model.user, keys[part], rows[part]) for part in torch.arange(150).split(60)]


def sets_items(names):
    for name in names:
        for when in ("before", "on_fit_start", "on rank 0", "later"):
            with named((name, when)), crowded():
                model, reference = (Keyed(max_idle_steps=1, min_count=2) for _ in range(2))
                hooks = {}
                if when == "later":
                    hooks["on_train_batch_end"] = lambda module: module.global_step == 3 and fill(module)
                    train_plainly(reference, 3, keyed_batch)
                    reference.configure_optimizers = partial(lambda optimizer: optimizer, reference.trained_with[0])
                elif when == "before":
                    fill(model)
                else:
                    hooks["on_fit_start"] = lambda module, when=when: (rank() and when == "on rank 0") or fill(module)
                fill(reference)
                first = 3 * (when == "later")
                train_plainly(reference, 5 - first, keyed_batch, first=first)
                assert_same(fit(model, PLANS[name], 5, keyed_batch, callbacks=[calling(**hooks)]), reference)
                assert getattr(model, "rejected", reference.rejected) == reference.rejected and sum(reference.rejected)


@pytest.mark.parametrize("size", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_items_go_in_alike_under_every_plan(ranks, size):
    ranks(size).run(sets_items, list(PLANS) if size > 1 else ["row_wise"])


class Late(Keyed):
    def configure_model(self):
        self.user = KeyedEmbedding(96, 6)
        fill(self)


def sets_items_elsewhere():
    with crowded():
        reference = Late()
        reference.configure_model()
        assert_same(fit(Late(), PLANS["row_wise"], 2, keyed_batch), train_plainly(reference, 2, keyed_batch))

        model, reference = Keyed(capacity=1024), Keyed(capacity=1024)
        trainer = fit(model, PLANS["row_wise"], 1, keyed_batch)
        train_plainly(reference, 1, keyed_batch)
    assert model.user.set_items(*vectors(40, seed=rank())) == 0  # after the run, and other keys on each rank
    for seed in range(2):
        reference.user.set_items(*vectors(40, seed=seed))
    assert_same(trainer, reference)


def test_also_in_configure_model_and_after_the_run(ranks):
    ranks(2).run(sets_items_elsewhere)


def sets_items_before_sharding():
    def fit_with(keys):
        def set_keys(module):
            module.user.set_items(keys, torch.ones(len(keys), 6))

        model = Keyed(capacity=1024)
        fit(model, PLANS["row_wise"], 1, keyed_batch, callbacks=[calling(setup=set_keys)])
        return as_dict(model.user).keys()

    keys = torch.arange(9000, 9010)
    for given_to_rank_1 in (keys[:0], keys.flip(0)[:4]):
        assert fit_with(given_to_rank_1 if rank() else keys) >= set(keys.tolist())
    model = Keyed(capacity=1024)
    model.user.set_items(keys[rank() :: 2], torch.ones(5, 6))
    with pytest.raises(RuntimeError, match=r"lacks 5 keys of rank 1's.*`on_fit_start`"):
        fit(model, PLANS["row_wise"], 1, keyed_batch)
    assert as_dict(model.user).keys() == set(keys[rank() :: 2].tolist())


def test_keys_that_rank_0_lacks_at_sharding_are_an_error_on_every_rank(ranks):
    ranks(2).run(sets_items_before_sharding)


# top_k


def by_brute_force(queries, table, k, exclude=None):
    keys, rows = table.items()
    scores = queries @ rows.T
    for query, own in enumerate([] if exclude is None else exclude):
        scores[query, torch.isin(keys, torch.as_tensor(own, dtype=torch.int64))] = -torch.inf
    best = scores.sort(dim=1, descending=True, stable=True)
    return best.values[:, :k], keys[best.indices[:, :k]]


@pytest.mark.parametrize("seed", range(8))
def test_the_best_keys_are_those_of_the_items(seed):
    draw = random.Random(seed)
    table = draw.choice([KeyedEmbedding, KeyedEmbeddingBag])(128, 6)
    keys, rows = vectors(draw.choice([0, 3, 100]), seed=seed)
    quietly(table, keys, rows.round())  # with many ties
    queries, k = torch.randint(-2, 3, (draw.choice([0, 1, 7]), 6)).float(), draw.choice([0, 1, 5, 128])
    lists = [hashed(torch.randint(300, (draw.choice([0, 60]),))).tolist() for _ in queries]
    with small_tiles(), mock.patch.object(key_scores, "_BLOCK_ROWS", 16):
        for exclude in (None, lists, hashed(torch.randint(300, (len(queries), 40)))):
            assert_close(top_k(queries, table, k, exclude=exclude), by_brute_force(queries, table, k, exclude))


def test_no_empty_or_forgotten_slot_is_returned():
    table = KeyedEmbedding(64, 2, max_idle_steps=1, init="zeros")
    optimizer = torch.optim.SGD(table.parameters(), lr=1)
    for keys in (torch.arange(10), *[torch.tensor([-1, 77])] * 3):
        step(table, optimizer, keys)
    scores, keys = top_k(torch.ones(4, 3, 2), table, 5, exclude=torch.full((4, 3, 1), -1))
    assert keys.shape == (4, 3, 2) and keys[0, 0].tolist() == [77, -1] and scores[0, 0].tolist() == [-6, -torch.inf]
    for options, message in [
        ({"k": 65}, "from 0 to 64"),
        ({"k": 1, "bias": torch.zeros(64)}, "no `bias`"),
        ({"k": 1, "exclude": [[1]]}, r"each of the \(2,\) queries"),
        ({"k": 1, "exclude": torch.ones(2, 1)}, "int64"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            top_k(torch.ones(2, 2), table, **options)


@pytest.mark.parametrize("is_keyed", [True, False])
def test_exclude_takes_sets_and_a_flat_list_for_one_query(is_keyed):
    table = rows = torch.arange(4.0)[:, None]
    if is_keyed:
        table = KeyedEmbedding(32, 1)
        table.set_items(torch.arange(4), rows)
    assert top_k(torch.ones(2, 1), table, 1, exclude=[{3, 2}, set()])[1].tolist() == [[1], [3]]
    for exclude, best in [([3], 2), ([3, 2], 1), ({3, 2}, 1), ([[3]], 2), ([], 3), ([torch.tensor(3)], 2)]:
        assert top_k(torch.ones(1), table, 1, exclude=exclude)[1].tolist() == [best]
    with pytest.raises(ValueError, match=r"each of the \(2,\) queries"):
        top_k(torch.ones(2, 1), table, 1, exclude=[3, 2])
    with pytest.raises(TypeError, match="queries must be a tensor, not ndarray"):
        top_k(torch.ones(2, 1).numpy(), table, 1)


def test_an_unsigned_key_can_be_excluded():
    table = KeyedEmbedding(32, 1)
    table.set_items(torch.tensor([2**63 + 5, 1], dtype=torch.uint64), torch.tensor([[2.0], [1.0]]))
    assert top_k(torch.ones(1, 1), table, 1, exclude=[[2**63 + 5, -3]])[1].tolist() == [[1]]


def refuses_slots(table):
    with pytest.raises(TypeError, match="Pass the module itself"):
        top_k(torch.ones(1, 6), table.weight, 1)


def test_a_keyed_weight_is_refused_since_its_rows_are_slots():
    refuses_slots(KeyedEmbedding(32, 6))


def retrieval_loss(model, batch):
    scores, _ = top_k(model.user(batch["user"]), model.item, 3, exclude=batch["item"])
    return scores.sum() / 50


def retrieves(names):
    for name in names:
        with named(name), crowded(), gathering(False):
            make = partial(Keyed, extra=retrieval_loss, max_idle_steps=2)
            model, reference = make(), train_plainly(make(), 5, keyed_batch)
            assert_same(fit(model, PLANS[name], 5, keyed_batch), reference)
            refuses_slots(model.item)
            queries = torch.randn(3 * rank(), 6)
            exclude = [reference.item.items()[0][:50]] * len(queries)
            with torch.no_grad():
                assert_close(
                    top_k(queries, model.item, 96, exclude=exclude),
                    by_brute_force(queries, reference.item, 96, exclude),
                )
                if rank() == 0:
                    assert_close(
                        top_k(torch.ones(1, 5), model.tags, 4), by_brute_force(torch.ones(1, 5), reference.tags, 4)
                    )


def test_sharded_tables_retrieve_and_train_through_it_as_plain_ones_do(ranks):
    ranks(2).run(retrieves, list(PLANS))


# torch.export


class Served(nn.Module):
    def __init__(self, mode="sum"):
        super().__init__()
        self.user = KeyedEmbedding(64, 6, padding_key=-1, max_idle_steps=1)
        self.tags = KeyedEmbeddingBag(96, 6, mode=mode, padding_key=0, seed=3)
        self.words = KeyedEmbeddingBag(96, 6, mode="sum", include_last_offset=True, init="uniform(-1, 1)")
        self.country = nn.Embedding(7, 6)
        self.regions = nn.EmbeddingBag(7, 6, mode=mode, padding_idx=2)

    def forward(self, user, tags, words, offsets, weights):
        offsets = torch.cat([offsets, offsets.new_full((1,), words.shape[0])])
        rest = self.words(words, offsets, weights) + self.country(user % 7) + self.regions(tags % 7)
        return (self.user(user) * (self.tags(tags) + rest)).sum(1)


def request(size, seed):
    draw = partial(torch.randint, generator=torch.Generator().manual_seed(seed))
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), (draw(3, (size,)) + 2).cumsum(0)])
    user, tags, words = (hashed(draw(60, shape)) for shape in ((size,), (size, 3), (int(offsets[-1]),)))
    return user, tags, words, offsets[:-1], torch.rand(len(words))


def trained(mode):
    model = Served(mode)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for seed in range(4):
        optimizer.zero_grad()
        model(*request(9, seed)).sum().backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize(
    ("quantize", "mode", "strict"),
    [(None, "mean", False), (None, "max", True), ("int8", "sum", False), ("int4", "mean", False)],
)
def test_an_exported_module_gives_the_same_scores_for_any_batch(tmp_path, quantize, mode, strict):
    model = trained(mode)
    if quantize:
        torch.save({"state_dict": model.state_dict()}, tmp_path / "a.ckpt")
        tables = [name for name, _ in model.named_children()]
        consolidate(tmp_path / "a.ckpt", tmp_path / "a.safetensors", quantize, tables=tables)
        model = load_quantized(Served(mode), tmp_path / "a.safetensors")
        held = as_dict(model.user)
        assert top_k(torch.ones(6), model.user, 1)[1].item() == max(held, key=lambda key: held[key].sum())
        with pytest.raises(RuntimeError, match="quantized"):
            model.user.set_items(torch.tensor([12345]), torch.ones(1, 6))
        assert as_dict(model.user).keys() == held.keys()

    batch, words = Dim("batch"), Dim("words")
    shapes = [{0: batch}, {0: batch}, {0: words}, {0: batch}, {0: words}]
    program = torch.export.export(model, request(5, 0), dynamic_shapes=shapes, strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    for graph in (program.module(), torch.export.load(file).module()):
        for size in (1, 2, 40):
            inputs = request(size, 3)
            assert_close(graph(*inputs), model(*inputs), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("make", [KeyedEmbedding, KeyedEmbeddingBag])
def test_a_graph_takes_narrower_keys_than_its_example(make):
    table, keys = make(4096, 4, padding_key=2**32 + 1), torch.arange(-50, 50).view(50, 2)
    table.set_items(keys[:40].flatten(), torch.randn(80, 4))
    assert_close(torch.export.export(table, (keys,)).module()(keys.int()), table(keys))


def test_top_k_says_that_it_cannot_be_exported():
    class Retriever(Served):
        def forward(self, queries):
            return top_k(queries, self.user, 1)

    with pytest.raises(RuntimeError, match="`top_k` cannot be exported"):
        torch.export.export(Retriever(), (torch.ones(2, 6),), strict=False)
