"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import concurrent.futures
import importlib.util
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = Path("jspec/cpu/src")
# Only the kernels' own fused multiplications may be fused, or a sum would depend on its tile.
FLAGS = ["-std=c++17", "-O2", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-Wall", "-Wextra"]


class BuildLibrary(build_ext):
    """A plain shared library, which ctypes opens, and so serves every version of Python."""

    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", "/") + ".so"

    def build_extension(self, extension: Extension) -> None:
        headers = Path(importlib.util.find_spec("jaxlib").origin).with_name("include")
        flags = [*FLAGS, "-isystem", str(headers)]

        def compiled(source: str) -> str:
            return self.compiler.compile([source], self.build_temp, extra_postargs=flags)[0]

        with concurrent.futures.ThreadPoolExecutor() as threads:
            objects = list(threads.map(compiled, extension.sources))
        library = self.get_ext_fullpath(extension.name)
        self.compiler.link_shared_object(objects, library, target_lang="c++")


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(
            "jspec.cpu.libkernels",
            sorted(map(str, SOURCES.glob("*.cc"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            optional=True,  # with no compiler, jspec runs on jnp
        )
    ],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": AnyPythonWheel},
)
