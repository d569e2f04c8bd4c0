import pytest

from tests.support.chat_models import HERMES, SCRIPT, write_reciter
from tests.support.server import serving
from tests.support.tiny import write_checkpoint


@pytest.fixture(scope="session")
def babbler(tmp_path_factory):
    """A checkpoint that writes random bytes, with room for a prompt that takes minutes."""
    return write_checkpoint(tmp_path_factory.mktemp("babbler"), template=HERMES, max_position_embeddings=1 << 18)


@pytest.fixture(scope="session")
def server(babbler):
    with serving(babbler, "--alias", "tiny", "--backend", "cpu", "--threads", 1, "--max-queue", 20) as running:
        yield running


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    """A server whose model thinks, answers and calls a tool, in the same words each time."""
    with serving(write_reciter(tmp_path_factory.mktemp("reciter"), SCRIPT), "--backend", "emulate") as running:
        yield running


@pytest.fixture(scope="session")
def locked(checkpoint):
    """A server with a key, a context of 64 tokens, and a template that knows nothing of tools."""
    options = ["-c", 64, "--allow-origin", "http://localhost:3000", "--allow-host", "proxy.test", "--threads", 1]
    with serving(checkpoint(), *options, NPU_FORWARD_API_KEY="sesame") as running:
        yield running
