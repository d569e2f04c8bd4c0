"""What transformers was given for the results in `tests/recorded`, apart from the tiny checkpoints and their prompt."""

import numpy as np

from tests.support.tiny import RECORDED
from tests.support.tiny_speech import CONFIG, chirp

RECORDED_IDS = RECORDED / "awkward_ids.json"
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
AWKWARD = [
    "",
    " leading and trailing ",
    "\n\nlines\r\n\t and" + " " * 40,
    "ŵ🦭𐍈 e\u0301 é ﬁ 你好 مرحبا",
    "\x00\x7f\u200b\u2028\ufeff\ufffd.",
    "I'LL pay 1234567.89, don't",
    "<|im_ <s <think> {{ x }} {% y %}",
]

RECORDED_SPEECH = RECORDED / "whisper.npz"
TOKENS = np.random.RandomState(0).randint(0, CONFIG["vocab_size"], 447).tolist()
ROWS = [0, 1, 31, 32, 255, 256, 446]
FRAMES = [0, 1, 2, 100, 198, 199, 200, 201, 202, 2999]


def conversation(text):
    return [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")]


def recording():
    return chirp() + np.random.RandomState(0).normal(0, 0.002, 32_000).astype(np.float32)
