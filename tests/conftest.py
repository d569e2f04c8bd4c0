import contextlib
import functools
import os
import signal
import tempfile

import hypothesis
import pytest

from npu_forward import Engine
from npu_forward.settings import read_settings

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Tests get an empty store of their own, and share the user's compiled kernels."""
    for variable in ("NPU_PREFILL_SPLIT", "NPU_SHARE", "NPU_BATCH_CHECK", "NPU_FORWARD_API_KEY"):
        os.environ.pop(variable, None)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with Ctrl-C ignored
    os.environ.setdefault("NUMBA_CACHE_DIR", str(read_settings().home / "compiled"))
    home = tempfile.TemporaryDirectory()
    config.add_cleanup(home.cleanup)
    os.environ["NPU_FORWARD_HOME"] = home.name


@pytest.fixture(scope="session")
def team():
    from npu_forward.kernels.program.team import Team

    return Team(2)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family)` is the folder of that family's tiny checkpoint. Do not change it.

    The session's store has one pack of it, by default int8, so `auto` means that one in whatever order tests run.
    """
    from npu_forward.runtime.importing.importer import import_model
    from tests.support.tiny import write_checkpoint

    session_home = os.environ["NPU_FORWARD_HOME"]

    @functools.cache
    def imported(family, weights):
        folder = write_checkpoint(tmp_path_factory.mktemp(family), family)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("NPU_FORWARD_HOME", session_home)
            import_model(folder, weights)
        return folder

    return lambda family="llama", weights="int8": imported(family, weights)


@pytest.fixture
def load(checkpoint):
    """`load(family, split=None, check=False, **options)` is an engine on a tiny checkpoint, by default int8."""
    with contextlib.ExitStack() as engines:

        def load_engine(family="llama", split=None, check=False, weights="int8", **options):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("NPU_PREFILL_SPLIT", split or "")
                patch.setenv("NPU_BATCH_CHECK", "1" if check else "")
                options = {"backend": "cpu", "weights": weights} | options
                return engines.enter_context(Engine.load(checkpoint(family, weights), **options))

        yield load_engine
