"""A whole checkpoint of three steps, for tests to damage or to save over."""

import warnings

from lightning.pytorch.callbacks import OnExceptionCheckpoint

from tests.legs import error_of, leg
from tests.models import Zoo, everywhere

ROWS = everywhere("row_wise")


def save(path, model=Zoo):
    leg(model(), ROWS, save=path)


def fit_with_rescue(model, folder, load=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return error_of(leg, model(), ROWS, load, callbacks=[OnExceptionCheckpoint(folder, "last")])
