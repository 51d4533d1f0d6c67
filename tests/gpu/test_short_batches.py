from shrink.worker import run_in_worker
from tests import dry_gpu


def test_a_short_last_batch_stays_within_the_plan():
    target = "tests.gpu.steps:peaks_of_short_batches"
    estimate, peak = run_in_worker(target, environment=dry_gpu.environment())
    assert peak <= 1.07 * estimate
