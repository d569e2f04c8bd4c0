"""Records transformers' ids for awkward text. Run it as a module, where transformers is installed."""

import json
from pathlib import Path

RECORDED = Path(__file__).parents[1] / "recorded" / "awkward_ids.json"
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


def conversation(text):
    return [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")]


def main():
    from transformers import AutoTokenizer

    recorded = {}
    for model in MODELS:
        tokenizer = AutoTokenizer.from_pretrained(model)
        chats = tokenizer.apply_chat_template(list(map(conversation, AWKWARD)), add_generation_prompt=True)
        recorded[model] = {"raw": tokenizer(AWKWARD).input_ids, "chat": chats["input_ids"]}
    RECORDED.write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
