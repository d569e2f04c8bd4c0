import time

import numpy as np
import openvino
import openvino_genai

from benchmarks.workers import serve, settings

chosen = settings()
properties = dict(chosen["properties"])
if "draft" in chosen:
    properties["draft_model"] = openvino_genai.draft_model(chosen["draft"], "CPU", **chosen["properties"])
pipeline = openvino_genai.LLMPipeline(chosen["model"], "CPU", **properties)


def generate(prompts: list[list[int]], tokens: int) -> float:
    config = openvino_genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
    if "draft" in chosen:
        config.num_assistant_tokens = chosen["draft_tokens"]
    ids = np.array(prompts, np.int64)
    inputs = openvino_genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
    started = time.perf_counter()
    result = pipeline.generate(inputs, config)
    assert all(len(answer) >= tokens for answer in result.tokens)
    return started + max(result.perf_metrics.raw_metrics.m_times_to_first_token) / 1e6


serve(generate)
