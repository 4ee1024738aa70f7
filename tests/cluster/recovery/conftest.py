from tests.torch.recovery.conftest import cluster, saved  # noqa: F401
