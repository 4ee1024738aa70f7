"""The two compiled modules. Where they cannot be built, zckpt installs without them."""

import platform
import sysconfig
from glob import glob

from setuptools import Extension, setup

HASHES = "zckpt/format/hashes"


def extension(name, *patterns):
    """A module of the hash kernels and the files that match the patterns."""
    files = sorted(file for pattern in (*patterns, f"{HASHES}/*.[ch]") for file in glob(pattern))
    return Extension(
        name,
        [file for file in files if file.endswith(".c")],
        depends=[file for file in files if file.endswith(".h")],
        include_dirs=[HASHES],
        extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden"],
        py_limited_api=True,
        optional=True,
    )


# Python without the GIL has no stable ABI.
if platform.machine() == "x86_64" and not sysconfig.get_config_var("Py_GIL_DISABLED"):
    modules = [
        extension("zckpt.format._sha256", "zckpt/format/_sha256.c"),
        extension("zckpt.engine.chunks.native._reader", "zckpt/engine/chunks/native/*.[ch]"),
    ]
    setup(ext_modules=modules, options={"bdist_wheel": {"py_limited_api": "cp311"}})
else:
    setup()
