"""Synthesises speech with pauses from the texts beside this file. Needs espeak-ng, festival and festvox-ru."""

import argparse
import io
import re
import subprocess
import wave
from pathlib import Path

import numpy as np

from npu_forward.runtime.speech.audio import read_audio
from npu_forward.runtime.speech.options import SAMPLE_RATE

VOICES = {
    "en": "espeak-ng -v en-us -s {speed} --stdout",
    "es": "espeak-ng -v es -s {speed} --stdout",  # barely intelligible to small models
    "ru": "text2wave -eval (voice_msu_ru_nsh_clunits)",
}
TEXTS = Path(__file__).with_name("texts")


def speak(text: str, language: str, speed: int = 150) -> np.ndarray:
    command = VOICES[language].format(speed=speed).split()
    sound = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    return np.concatenate(list(read_audio(io.BytesIO(sound))), axis=1).mean(axis=0)


def write_clip(path: Path, text: str, language: str, seed: int) -> None:
    """Up to a second follows each sentence, and up to four a paragraph, under a faint hiss."""
    random, parts = np.random.default_rng(seed), []
    speed = int(random.integers(135, 166))
    for paragraph in text.strip().split("\n\n"):
        for sentence in re.split(r"(?<=[.?!])\s+", paragraph):
            parts += [speak(sentence, language, speed), np.zeros(int(random.uniform(0.1, 1) * SAMPLE_RATE))]
        parts.append(np.zeros(int(random.uniform(1, 3) * SAMPLE_RATE)))
    samples = np.concatenate(parts)
    samples = 0.8 * samples + random.normal(0, 3e-4, len(samples))
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(np.round(samples * 32767).astype("<i2").tobytes())
    path.with_suffix(".txt").write_text(text, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets LANGUAGE-TAKE.wav, and its text in LANGUAGE-TAKE.txt")
    parser.add_argument("--takes", type=int, default=1, help="of each text, with other pauses and speeds")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    for language in VOICES:
        for take in range(given.takes):
            text = (TEXTS / f"{language}.txt").read_text("utf-8")
            write_clip(given.folder / f"{language}-{take}.wav", text, language, take)


if __name__ == "__main__":
    main()
