"""Models from further libraries, each of which does something else with `weight`."""

import sys
from functools import partial
from importlib.resources import files
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import yaml
from torch import nn

from tests.libraries.parity import Wrapper, drawer, equals_ddp, every_layout

USERS, ITEMS, RELATIONS, BATCH = 23, 37, 5, 8


def interactions():
    """Distinct pairs of a user and an item, the same on every rank."""
    draw = drawer(0)
    return torch.stack([draw(USERS, 90), draw(ITEMS, 90)]).unique(dim=1)


def recbole(kind, make_batch, **options):
    """The model's default options, without RecBole's Config and Dataset, which need NumPy 1 and files on disk."""
    from scipy import sparse

    config = {"device": "cpu"}
    for name in ("overall", "dataset/sample", f"model/{kind.__name__}"):
        config |= yaml.safe_load((files("recbole") / "properties" / f"{name}.yaml").read_text())
    pairs = interactions().numpy()
    dataset = SimpleNamespace(
        num={"user_id": USERS, "item_id": ITEMS}.get,
        inter_matrix=lambda form: sparse.coo_matrix(([1.0] * pairs.shape[1], tuple(pairs)), shape=(USERS, ITEMS)),
    )

    def update(matrix, entries):  # the graph models call this private method, which SciPy has dropped
        for key, value in entries.items():
            matrix[key] = value

    with mock.patch.object(sparse.dok_matrix, "_update", update, create=True):
        model = kind(config | options, dataset)
    return Wrapper(model, kind.calculate_loss, make_batch)


def triples(draw):
    return {"user_id": draw(USERS, BATCH), "item_id": draw(ITEMS, BATCH), "neg_item_id": draw(ITEMS, BATCH)}


def recbole_lightgcn():
    """Concatenates two weights into a sparse product, and calls the same tables for its penalty."""
    from recbole.model.general_recommender.lightgcn import LightGCN

    return recbole(LightGCN, triples, embedding_size=16, reg_weight=0.01)


def recbole_ngcf():
    """Never calls its tables: their concatenated weights go through graph layers with dropout."""
    from recbole.model.general_recommender.ngcf import NGCF

    return recbole(NGCF, triples, embedding_size=16, hidden_size_list=[8, 8], reg_weight=0.01)


def recbole_sasrec():
    """A full softmax over the transposed weight of a table that has a padding row."""
    from recbole.model.sequential_recommender.sasrec import SASRec

    def make_batch(draw):
        lengths = 1 + draw(6, BATCH)
        items = (1 + draw(ITEMS - 1, BATCH, 6)) * (torch.arange(6) < lengths[:, None])
        return {"item_id_list": items, "item_length": lengths, "item_id": 1 + draw(ITEMS - 1, BATCH)}

    sizes = {"hidden_size": 16, "inner_size": 16, "n_layers": 1, "MAX_ITEM_LIST_LENGTH": 6}
    return recbole(SASRec, make_batch, layer_norm_eps=1e-12, **sizes)  # PyYAML reads the default, 1e-12, as text


def deepctr_deepfm():
    """An L2 penalty over parameters that it put in a list when it was built. Half its tables have one column."""
    # Importing the package would ask PyPI for its newest version.
    sys.modules.setdefault("deepctr_torch.utils", SimpleNamespace(check_version=lambda version: None))
    from deepctr_torch.inputs import DenseFeat, SparseFeat
    from deepctr_torch.models import DeepFM

    def make_batch(draw):
        return torch.stack([draw(USERS, BATCH), draw(ITEMS, BATCH), draw(10, BATCH) / 10], 1), draw(2, BATCH).float()

    def loss(model, batch):
        features, clicked = batch
        error = nn.functional.binary_cross_entropy(model(features).squeeze(), clicked, reduction="sum")
        return error + model.get_regularization_loss() + model.aux_loss

    columns = [SparseFeat("user", USERS, 8), SparseFeat("item", ITEMS, 8), DenseFeat("price", 1)]
    model = DeepFM(columns, columns, dnn_hidden_units=(8,), l2_reg_linear=0.1, l2_reg_embedding=0.1, init_std=0.1)
    return Wrapper(model, loss, make_batch)


class Constrained(Wrapper):
    """PyKEEN's own loop makes this call after every step."""

    def on_train_batch_end(self, *_):
        self.model.post_parameter_update()


def pykeen(name, loss):
    from pykeen import models
    from pykeen.triples import KGInfo

    def make_batch(draw):
        return torch.stack([draw(ITEMS, BATCH), draw(RELATIONS, BATCH), draw(ITEMS, BATCH)], 1), draw(ITEMS, BATCH)

    graph = KGInfo(num_entities=ITEMS, num_relations=RELATIONS, create_inverse_triples=False)
    model = getattr(models, name)(triples_factory=graph, embedding_dim=8, random_seed=0)
    return Constrained(
        model, lambda model, batch: loss(model, *batch) + model.collect_regularization_term(), make_batch
    )


def against_a_false_tail(model, facts, tails):
    false = torch.cat([facts[:, :2], tails[:, None]], 1)
    return model.loss.process_slcwa_scores(model.score_hrt(facts), model.score_hrt(false))


def against_all_tails(model, facts, _):
    return nn.functional.cross_entropy(model.score_t(facts[:, :2]), facts[:, 2])


def pykeen_transe():
    """After each step, assigns the normalised rows to `weight.data`."""
    return pykeen("TransE", against_a_false_tail)


def pykeen_distmult():
    """Scores against a view of the whole weight, and normalises it after each step."""
    return pykeen("DistMult", against_all_tails)


def pykeen_rotate():
    """Views its weights as complex numbers, in the step and in the constraint."""
    return pykeen("RotatE", against_all_tails)


def pyg_lightgcn():
    """Passes messages over the weight, and indexes it for the penalty."""
    from torch_geometric.nn import LightGCN

    edges = interactions() + torch.tensor([[0], [USERS]])
    edges = torch.cat([edges, edges.flip(0)], 1)

    def loss(model, pairs):
        liked, others = model(edges, pairs).chunk(2)
        return model.recommendation_loss(liked, others, node_id=pairs.unique(), lambda_reg=0.1)

    return Wrapper(
        LightGCN(USERS + ITEMS, 16, num_layers=2),
        loss,
        lambda draw: torch.stack([draw(USERS, BATCH).repeat(2), USERS + draw(ITEMS, 2 * BATCH)]),
    )


def x_transformers_tied():
    """Its head is a closure that multiplies by the transposed weight."""
    from x_transformers import AutoregressiveWrapper, Decoder, TransformerWrapper

    layers = Decoder(dim=16, depth=1, heads=2, attn_dim_head=8)
    model = TransformerWrapper(num_tokens=ITEMS, max_seq_len=12, attn_layers=layers, tie_embedding=True)
    return Wrapper(AutoregressiveWrapper(model), lambda model, tokens: model(tokens), lambda draw: draw(ITEMS, 3, 9))


def sentence_transformers_static():
    """An EmbeddingBag made from pretrained vectors, inside a SentenceTransformer and its loss module."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{word}": word for word in range(ITEMS)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    encoder = SentenceTransformer(modules=[StaticEmbedding(tokenizer, torch.randn(ITEMS, 16))], device="cpu")

    def sentences(draw):
        return [" ".join(f"w{word}" for word in draw(ITEMS, 1 + size).tolist()) for size in draw(5, BATCH).tolist()]

    return Wrapper(
        MultipleNegativesRankingLoss(encoder),
        lambda loss, pairs: loss([dict(side) for side in pairs], None),
        lambda draw: [encoder.preprocess(sentences(draw)) for _ in range(2)],
        partial(torch.optim.AdamW, lr=0.02, eps=1e-3),
    )


@every_layout
@pytest.mark.parametrize(
    "build",
    [
        recbole_lightgcn,
        recbole_ngcf,
        recbole_sasrec,
        deepctr_deepfm,
        pykeen_transe,
        pykeen_distmult,
        pykeen_rotate,
        pyg_lightgcn,
        x_transformers_tied,
        sentence_transformers_static,
    ],
)
def test_equals_ddp(ranks, build, layout):
    ranks(2).run(equals_ddp, build, layout)
