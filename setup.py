"""The one compiled module. Where it cannot be built, zckpt installs without it."""

import platform
import sysconfig

from setuptools import Extension, setup

# Python without the GIL has no stable ABI.
if platform.machine() == "x86_64" and not sysconfig.get_config_var("Py_GIL_DISABLED"):
    sha256 = Extension(
        "zckpt.format._sha256",
        ["zckpt/format/_sha256.c"],
        extra_compile_args=["-O3"],
        py_limited_api=True,
        optional=True,
    )
    setup(ext_modules=[sha256], options={"bdist_wheel": {"py_limited_api": "cp311"}})
else:
    setup()
