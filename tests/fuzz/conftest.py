import pytest
from hypothesis import HealthCheck, settings


@pytest.fixture(
    params=[100, pytest.param(10_000, marks=[pytest.mark.soak, pytest.mark.timeout(0)])]
)
def fuzzing(request):
    """Hypothesis settings that try the same examples on every run, however slow the machine."""
    return settings(
        max_examples=request.param,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
