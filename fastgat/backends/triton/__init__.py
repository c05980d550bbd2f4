"""The triton backend."""


def missing(device_type: str) -> str | None:
    return "this version has no triton kernels"
