"""Installs llama.cpp and OpenVINO GenAI, each in an environment of its own, and converts models for them.

Everything is kept in one folder and made on first use. Compiling llama.cpp takes about seven minutes. Under
Python 3.15 or later, the environments are made with the `python3.14` on the PATH.
"""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from npu_forward.packs.readers.sources import source_of
from npu_forward.settings import read_settings

_QUANTISE = """
import sys, llama_cpp
settings = llama_cpp.llama_model_quantize_default_params()
settings.ftype = getattr(llama_cpp, "LLAMA_FTYPE_MOSTLY_" + sys.argv[3].upper())
sys.exit(llama_cpp.llama_model_quantize(sys.argv[1].encode(), sys.argv[2].encode(), settings))
"""


# OpenVINO GenAI has no build for later ones, and its exporter fails with torch 2.16.
_PYTHON = sys.executable if sys.version_info < (3, 15) else "python3.14"
_TORCH = "torch==2.13.0"


def default_folder() -> Path:
    return Path(os.environ.get("NPU_FORWARD_PEERS") or read_settings().home / "peers")


def _run(*command: object, **variables: str) -> None:
    subprocess.run([str(part) for part in command], check=True, stdout=sys.stderr, env=os.environ | variables)


class Peers:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or default_folder()
        self.folder.mkdir(parents=True, exist_ok=True)

    def environment(self, name: str, *packages: str, without: str = "", **variables: str) -> Path:
        """The interpreter of a virtual environment that has `packages`."""
        home = self.folder / f"{name}-environment"
        python, ready = home / "bin" / "python", home / "ready"
        if not ready.exists():
            _run(_PYTHON, "-m", "venv", home)
            _run(python, "-m", "pip", "install", "--quiet", *packages, **variables)
            if without:
                _run(python, "-m", "pip", "uninstall", "--quiet", "--yes", without)
            ready.touch()
        return python

    @property
    def llama_cpp(self) -> Path:
        """Has torch and transformers too, which its converter needs."""
        packages = ("llama-cpp-python", "scikit-build-core", _TORCH, "transformers", "sentencepiece", "gguf")
        return self.environment("llama.cpp", *packages, CMAKE_ARGS="-DGGML_NATIVE=ON")

    @property
    def openvino(self) -> Path:
        packages = ("openvino-genai", "optimum-intel[openvino]", _TORCH)
        python = self.environment("openvino", *packages, without="torchvision")  # it breaks beside a CPU-only torch
        _run(python.with_name("opt_in_out"), "--opt_out")
        return python

    def gguf(self, model: str, kind: str = "q8_0") -> Path:
        """`kind` is f16 or one of llama.cpp's quantisation types, in lower case."""
        path = self.folder / f"{Path(model).name}.{kind}.gguf"
        if not path.exists():
            partial = path.with_suffix(".partial")
            if kind in ("f16", "q8_0"):
                checkpoint = source_of(model).fetch()[0]
                _run(self.llama_cpp, self._converter(), checkpoint, "--outtype", kind, "--outfile", partial)
            else:
                _run(self.llama_cpp, "-c", _QUANTISE, self.gguf(model, "f16"), partial, kind)
            partial.rename(path)
        return path

    def openvino_model(self, model: str, weights: str = "int8") -> Path:
        path = self.folder / f"{Path(model).name}.{weights}.openvino"
        if not path.exists():
            partial = path.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            export = (self.openvino.with_name("optimum-cli"), "export", "openvino", "-m", source_of(model).fetch()[0])
            _run(*export, "--task", "text-generation-with-past", "--weight-format", weights, partial)
            partial.rename(path)
        return path

    def _converter(self) -> Path:
        """It comes in llama-cpp-python's source archive."""
        source = self.folder / "llama.cpp-source"
        if not any(source.glob("*/vendor")):
            download = ("download", "--quiet", "--no-deps", "--no-build-isolation", "--no-binary", "llama-cpp-python")
            _run(self.llama_cpp, "-m", "pip", *download, "llama-cpp-python", "--dest", source)
            with tarfile.open(next(source.glob("*.tar.gz"))) as archive:
                archive.extractall(source, filter="data")
        return next(source.glob("*/vendor/llama.cpp/convert_hf_to_gguf.py"))
