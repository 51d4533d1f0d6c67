"""Scripts that run out of memory, under `shrink run`. tests/test_guide.py runs one more."""

import pytest

from tests.automatic.running import check_on_the_dry_gpu, check_under_a_cap

pytestmark = pytest.mark.slow
CAPS = {
    "long_signal.py": 100,
    "denoiser.py": 150,
    "text_classifier.py": 120,
    "volume_unet.py": 110,
    "wide_autoencoder.py": 250,
    "feeding.py dataset": 100,
    "feeding.py generator": 100,
    "feeding.py loop": 100,
    "gan.py": 100,
}


@pytest.mark.parametrize("script", CAPS)
def test_it_fails_under_a_cap_and_then_ends_as_an_uncapped_run_does(script, tmp_path):
    has_dropout = script == "denoiser.py"
    check_under_a_cap(script, CAPS[script], tmp_path, same_weights=not has_dropout)


@pytest.mark.parametrize("script", CAPS)
def test_it_runs_at_full_size_on_a_card(script, tmp_path):
    check_on_the_dry_gpu(script, 12 if "autoencoder" in script else 8, tmp_path)
