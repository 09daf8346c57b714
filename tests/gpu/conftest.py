from tests.core.test_tensors import device  # noqa: F401
