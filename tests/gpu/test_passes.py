"""Every pass on a dry GPU, with and without XLA."""

import pytest

from shrink.pass_api.registry import load_passes
from shrink.worker import run_in_worker
from tests import dry_gpu
from tests.gpu.steps import CASES

pytestmark = pytest.mark.parametrize("name", CASES)


@pytest.fixture(
    scope="module", params=[pytest.param(False, marks=pytest.mark.slow), True], ids=["graph", "xla"]
)
def steps(request):
    target = "tests.gpu.steps:measure_all"
    return run_in_worker(target, request.param, environment=dry_gpu.environment())


def test_the_step_stays_on_the_card_and_moves_about_one_batch(steps, name):
    step = steps[name]
    assert step.passes == [name] and load_passes().keys() - CASES.keys() == {"conv-gradients"}
    assert step.on_the_host == set() and step.moved.launches > 0
    moved = step.moved.bytes_to_card + step.moved.bytes_to_host
    assert 0.5 * step.batch_bytes <= moved <= 1.5 * step.batch_bytes


def test_the_estimate_is_near_the_allocators_peak(steps, name):
    assert 0.93 <= steps[name].estimate / steps[name].peak <= 1.3
