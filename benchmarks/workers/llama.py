"""llama.cpp through its C API, without llama-cpp-python's own sampling and copying."""

import time

import llama_cpp
import numpy as np

from benchmarks.workers import serve, settings

chosen = settings()
BATCH = 2048
silence = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(silence, None)
llama_cpp.llama_backend_init()


class Context:
    def __init__(self, model: object, streams: int) -> None:
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_ctx = chosen.get("context", 2304) if streams == 1 else 256 * streams
        parameters.n_batch, parameters.n_seq_max = BATCH, streams
        parameters.n_threads = parameters.n_threads_batch = chosen["threads"]
        parameters.flash_attn_type = int(chosen["flash"])
        if "cache" in chosen:
            parameters.type_k = parameters.type_v = getattr(llama_cpp, f"GGML_TYPE_{chosen['cache'].upper()}")
        self.context = llama_cpp.llama_init_from_model(model, parameters)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self.batch = llama_cpp.llama_batch_init(BATCH, 0, 1)

    def forget_from(self, position: int) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), -1, position, -1)

    def extend(self, streams: list[list[int]], position: int, wanted: int = 1) -> list[int]:
        """Add tokens to each stream, and return the likeliest successor of each one's last `wanted`."""
        rows = [
            (stream, position + offset, token, offset >= len(tokens) - wanted)
            for stream, tokens in enumerate(streams)
            for offset, token in enumerate(tokens)
        ]
        likeliest, batch = [], self.batch
        for start in range(0, len(rows), BATCH):
            part = rows[start : start + BATCH]
            batch.n_tokens = len(part)
            for index, row in enumerate(part):
                batch.seq_id[index][0], batch.pos[index], batch.token[index], batch.logits[index] = row
                batch.n_seq_id[index] = 1
            if llama_cpp.llama_decode(self.context, batch):
                raise RuntimeError("llama_decode failed")
            for index in (index for index, row in enumerate(part) if row[3]):
                logits = llama_cpp.llama_get_logits_ith(self.context, index)
                likeliest.append(int(np.ctypeslib.as_array(logits, (self.vocabulary,)).argmax()))
        return likeliest


def load(path: str) -> object:
    return llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())


model = load(chosen["model"])
contexts: dict[int, Context] = {}  # by stream count; the first request for each count is a warm-up
draft = Context(load(chosen["draft"]), 1) if "draft" in chosen else None


def decode_with_draft(target: Context, tokens: list[int], length: int) -> None:
    drafted = 0  # tokens in the draft's cache
    while len(tokens) < length:
        draft.forget_from(drafted)
        guesses = draft.extend([tokens[drafted:]], drafted)
        while len(guesses) < chosen["draft_tokens"]:
            guesses += draft.extend([guesses[-1:]], len(tokens) + len(guesses) - 1)
        truths = target.extend([tokens[-1:] + guesses], len(tokens) - 1, wanted=len(guesses) + 1)
        right = next((at for at, guess in enumerate(guesses) if guess != truths[at]), len(guesses))
        drafted = len(tokens) + min(right, len(guesses) - 1)
        tokens += truths[: right + 1]
        target.forget_from(len(tokens) - 1)


def generate(prompts: list[list[int]], tokens: int) -> float:
    if len(prompts) not in contexts:
        contexts[len(prompts)] = Context(model, len(prompts))
    context, length = contexts[len(prompts)], len(prompts[0])
    context.forget_from(0)
    latest = context.extend(prompts, 0)
    first = time.perf_counter()
    if draft:
        decode_with_draft(context, prompts[0] + latest, length + tokens)
    else:
        for position in range(length, length + tokens - 1):
            latest = context.extend([[token] for token in latest], position)
    return first


serve(generate)
