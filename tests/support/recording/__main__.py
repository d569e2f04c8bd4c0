"""Records transformers' results again: `python -m tests.support.recording PYTHON`.

PYTHON has torch and transformers. It cannot be this environment's, because transformers needs an older tokenizers.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import tiny, tiny_speech
from tests.support.recording import inputs

with tempfile.TemporaryDirectory() as scratch:
    for family in tiny.CONFIGS:
        tiny.write_checkpoint(Path(scratch, family), family)
    Path(scratch, "whisper").mkdir()
    tiny_speech.write_speech_checkpoint(Path(scratch, "whisper"))
    given = {
        "text": {"families": list(tiny.CONFIGS), "prompt": tiny.PROMPT},
        "ids": {
            "models": inputs.MODELS,
            "texts": inputs.AWKWARD,
            "chats": [inputs.conversation(text) for text in inputs.AWKWARD],
        },
        "speech": {
            "samples": inputs.recording().tolist(),
            "tokens": inputs.TOKENS,
            "rows": inputs.ROWS,
            "frames": inputs.FRAMES,
            "heads": tiny_speech.GENERATION_CONFIG["alignment_heads"],
        },
    }
    command = [Path(sys.argv[1]).absolute(), "-I", Path(__file__).with_name("oracle.py"), tiny.RECORDED]
    subprocess.run(command, input=json.dumps(given), text=True, cwd=scratch, check=True)
