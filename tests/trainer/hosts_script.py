"""What `test_hosts.py` starts with torchrun on each of two hosts with two ranks."""

import sys
import warnings

from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from tests.models import Zoo, assert_same, everywhere, loader, make_trainer, train_plainly
from tests.ranks import rank

HOSTS = {"devices": 2, "num_nodes": 2}


class Hosted(Zoo):
    """Builds each epoch's batches once the ranks are up."""

    def __init__(self, seed=0):
        super().__init__("row_wise", seed=seed)

    def train_dataloader(self):
        return loader(3, first=3 * self.current_epoch)


def say(text):
    print(f"rank {rank()} {text}\n", end="", flush=True)


def trains_until_killed():
    trainer = make_trainer(everywhere("table_row_wise"), callbacks=[ModelCheckpoint(".", "saved")], **HOSTS)
    trainer.fit(model := Hosted())
    assert_same(trainer, train_plainly(Hosted(), 3))
    hosts = [{shard.rank // 2 for shard in table.shards} for table in trainer.strategy.plan.tables.values()]
    assert all(len(own) == 1 for own in hosts) and set.union(*hosts) == {0, 1}
    say("matches")
    announce = LambdaCallback(on_train_batch_end=lambda t, *_: say("is training") if t.global_step == 1 else None)
    make_trainer(everywhere("table_row_wise"), callbacks=[announce], max_epochs=10_000, **HOSTS).fit(model)


def resumes():
    trainer = make_trainer(everywhere("grid"), max_epochs=2, reload_dataloaders_every_n_epochs=1, **HOSTS)
    model = Hosted(seed=1)
    model.train_dataloader = lambda: loader(3, first=3)
    trainer.fit(model, ckpt_path="saved.ckpt")
    assert_same(trainer, train_plainly(Hosted(), 6))
    say("resumed")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="lightning")
    globals()[sys.argv[1]]()
