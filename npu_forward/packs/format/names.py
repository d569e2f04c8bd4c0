"""The names of a pack's files, apart from its weights."""

MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
KERNELS = "npu"  # the folder of the pack's own NPU kernels
PROVENANCE = "provenance.json"
