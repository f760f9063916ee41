import pytest

from roomlog.simulator.hostile import hostile_log


@pytest.fixture(scope="session")
def hostile_logs():
    return [hostile_log(seed, 400) for seed in range(50)]
