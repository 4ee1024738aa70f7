import importlib.util

from hypothesis import HealthCheck, settings

from tests.support.minio import minio, proxy, s3  # noqa: F401

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=3000)
settings.load_profile("quick")

# Without torch, what does not need it still runs.
collect_ignore = [] if importlib.util.find_spec("torch") else ["torch", "integrations", "gpu"]
