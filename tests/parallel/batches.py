import ductile
from tests.support.sharded import run_rounds, whole
from tests.support.toy import microbatches

BATCHES = microbatches([1, 15, 7, 2, 9])


def sums_of(group, module, batches, per_round=None, **options):
    model = ductile.shard(module, group, **options)
    window = ductile.Window(model)
    run_rounds(model, window, batches, per_round)
    finished = window.finish_sums()
    return whole(model, finished.pieces), finished.totals.loss
