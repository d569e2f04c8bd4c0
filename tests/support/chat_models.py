"""Small templates that lay out a chat as each family's own does, and tiny models to go with them."""

import numpy as np

from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.tokenizer import Tokenizer
from tests.support.tiny import byte_tokenizer, write_checkpoint

WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Łódź"]}, "hot": {"type": "boolean"}},
    "required": ["city", "hot"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]


def template(call="", *, opening="", more=""):
    """ChatML with tools. `call` writes one past call, `c`; `opening` ends the prompt."""
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        f"{more}{{% for c in m.tool_calls %}}{call}{{% endfor %}}<|im_end|>\n{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{opening}{{% endif %}}"
    )


HERMES = template(
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>",
    opening="{% if enable_thinking is false %}<think></think>{% endif %}",
)
HERMES_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# For `write_reciter`: it thinks, answers and calls a tool.
SCRIPT = ["<think>", "\nLet me", " see.\n", "</think>", "\n\nIt is <b>bold</b>", " to ask.\n", "<tool_call>"]
SCRIPT += ['\n{"name": "weather", ', '"arguments": {"city": "Oslo", ', '"hot": false}}\n', "</tool_call>"]


def tokenizer_for(source, special=(), added=(), backend=None, special_tokens=None, context=None):
    """A `Tokenizer` with no weights behind it."""
    backend = backend or byte_tokenizer()
    backend.add_special_tokens(list(special))
    backend.add_tokens(list(added))
    names = special_tokens or {"eos_token": "<|endoftext|>"}
    return Tokenizer(TextAssets(backend.to_str(), source, names), context)


def write_reciter(folder, script):
    """A model that answers every chat with `script`, a list of distinct tokens, and then ends its turn.

    Its layers are turned down, so the next token depends only on the last one.
    """
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([*HERMES_TOKENS, *script])
    compiled = tokenizer.compile()
    chain = [*compiled.encode("\n").ids, *map(compiled.token_to_id, [*script, "<|im_end|>"])]

    def recite(tensors):
        for name in tensors:
            if "o_proj" in name or "down_proj" in name:
                tensors[name] *= 1e-3
        tensors["model.norm.weight"] = np.ones_like(tensors["model.norm.weight"])
        tensors["lm_head.weight"][chain[1:]] = 5 * tensors["model.embed_tokens.weight"][chain[:-1]]

    write_checkpoint(folder, edit=recite, template=HERMES, vocab_size=compiled.get_vocab_size())
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
