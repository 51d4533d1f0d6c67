"""A script that trains a KerasHub task, under `shrink run`."""

import pytest

from tests.automatic.running import check_under_a_cap


@pytest.mark.slow
def test_it_fails_under_a_cap_and_then_ends_as_an_uncapped_run_does(tmp_path):
    check_under_a_cap("hub_task.py", 200, tmp_path)
