"""`shrink.rewrite` in a process that holds a dry GPU."""

import pytest

from shrink.worker import run_in_worker
from tests import dry_gpu

POOL = (4096 - 102 - 1536) * 2**20  # less the context, and what TensorFlow leaves to CUDA


def in_notebook(function, *arguments, count=1, **more):
    environment = dry_gpu.environment(4096, 86, count=count) | more
    return run_in_worker(f"tests.gpu.notebooks:{function}", *arguments, environment=environment)


def assert_trained_on_the_card(report):
    assert report["known"] and report["passes"] and report["validation"]["device"] == "gpu"
    assert 0.4 * POOL < report["validation"]["measured_peak_bytes"] <= POOL


@pytest.mark.slow
def test_weights_that_xla_has_freed_are_refused_and_a_new_model_is_not():
    first, second, rebuilt = in_notebook("after_running_out", True)
    assert "weights are gone" in first and second == first
    assert_trained_on_the_card(rebuilt)


@pytest.mark.slow
def test_freed_weights_are_told_from_the_weights_that_took_their_place():
    newer, sharing, failed = in_notebook("after_other_models_took_the_memory")
    assert newer["known"] and sharing["known"] and "weights are gone" in failed


@pytest.mark.slow
def test_freezing_freed_layers_does_not_hide_them():
    assert "weights are gone" in in_notebook("after_freezing_what_was_freed")


def test_a_result_that_runs_out_of_memory_is_neither_used_nor_saved(tmp_path):
    in_notebook("after_the_result_ran_out", tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_plan_fits_with_memory_growth_in_its_own_process_and_after_loading(tmp_path):
    path, growth = tmp_path / "model.keras", {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    for is_saved in (False, True):
        assert 0.6 * POOL < in_notebook("with_large_weights", path, is_saved, **growth) <= POOL


@pytest.mark.slow
def test_without_xla_the_weights_survive_and_the_budget_is_the_whole_pool():
    # As on Colab, where the allocator keeps all that the failed step made it claim.
    report, *_ = in_notebook("after_running_out", False, TF_FORCE_GPU_ALLOW_GROWTH="true")
    assert_trained_on_the_card(report)
    assert report["budget_bytes"] == pytest.approx(2**32, rel=0.01) and not report["xla"]


@pytest.mark.slow
def test_a_trial_that_runs_out_of_memory_leads_to_a_tighter_plan_with_the_true_weights():
    report = in_notebook("with_a_hopeful_estimate")
    assert "ran out of memory" in " ".join(report["notes"])
    assert_trained_on_the_card(report)


def test_each_of_two_mirrored_cards_stays_within_the_plan():
    report, peaks = in_notebook("on_two_cards", count=2)
    assert report["passes"] and (report["replicas"], report["xla"]) == (2, False)
    assert all(0.5 < peak / report["after"]["peak_bytes"] < 1.07 for peak in peaks)


def test_tensorflow_does_not_swap_a_planned_step_to_the_host():
    assert 0.5 < in_notebook("batches_moved_near_the_limit") < 1.5


@pytest.mark.slow
def test_xla_does_not_keep_a_recomputed_loops_zeros_from_the_forward_pass():
    assert in_notebook("estimate_over_peak", "separable_net", "1.92GB") > 0.97


@pytest.mark.slow
def test_a_failed_evaluation_costs_no_weights():
    assert in_notebook("after_evaluate_ran_out")["known"]


def test_a_model_on_the_host_reaches_the_card_only_in_fewer_bits():
    size, peak = in_notebook("from_the_host")
    assert size / 4 < peak < size * 3 / 4


@pytest.mark.slow
def test_auto_makes_a_cell_train_whose_weights_xla_has_freed(tmp_path):
    in_notebook("auto_after_running_out", XDG_CACHE_HOME=str(tmp_path))
