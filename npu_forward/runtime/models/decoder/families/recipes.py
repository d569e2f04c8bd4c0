"""The tensors of a decoder's pack, and where each comes from once `layouts` has made the checkpoint plain."""

from npu_forward.packs.quantising.recipe import ProjectionRecipe, Recipe, TableRecipe, VectorRecipe
from npu_forward.runtime.models.decoder.families.config import DecoderConfig

LayerRecipe = VectorRecipe | ProjectionRecipe
IGNORED = ["rotary_emb.inv_freq"]

# A layer's norms: our name for each, and the checkpoint's. It uses "post_attention_layernorm" for two different ones.
_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_NORMS_WITH_BRANCH_NORMS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}


def embedding(decoder: DecoderConfig) -> TableRecipe:
    return TableRecipe("embedding", "model.embed_tokens.weight", decoder.vocab_size, decoder.hidden_size)


def final_norm(decoder: DecoderConfig) -> VectorRecipe:
    return VectorRecipe("final_norm", "model.norm.weight", decoder.hidden_size, decoder.norm_offset)


def head(decoder: DecoderConfig) -> ProjectionRecipe:
    source = "model.embed_tokens" if decoder.tie_word_embeddings else "lm_head"
    return ProjectionRecipe("head", decoder.hidden_size, {source: decoder.vocab_size})


def layer(decoder: DecoderConfig, index: int) -> list[LayerRecipe]:
    ours, theirs = f"layers.{index}", f"model.layers.{index}"
    norms = _NORMS_WITH_BRANCH_NORMS if decoder.branch_norms else _NORMS
    recipes: list[LayerRecipe] = [
        VectorRecipe(f"{ours}.{name}", f"{theirs}.{source}.weight", decoder.hidden_size, decoder.norm_offset)
        for name, source in norms.items()
    ]
    recipes += _attention(decoder, ours, f"{theirs}.self_attn")
    recipes += _feed_forward(decoder, index, ours, f"{theirs}.mlp")
    return recipes


def everything(decoder: DecoderConfig) -> list[Recipe]:
    layers = [recipe for index in range(decoder.num_hidden_layers) for recipe in layer(decoder, index)]
    return [embedding(decoder), *layers, final_norm(decoder), head(decoder)]


def _attention(decoder: DecoderConfig, ours: str, theirs: str) -> list[LayerRecipe]:
    width, sizes = decoder.hidden_size, decoder.qkv_sizes
    qkv = {f"{theirs}.{part}_proj": rows for part, rows in sizes.items()}
    recipes: list[LayerRecipe] = [
        ProjectionRecipe(f"{ours}.attn_qkv", width, qkv, decoder.attention_bias or decoder.qkv_bias),
        ProjectionRecipe(f"{ours}.attn_out", sizes["q"], {f"{theirs}.o_proj": width}, decoder.attention_bias),
    ]
    if decoder.qk_norm:
        for norm in ("q_norm", "k_norm"):
            source = f"{theirs}.{norm}.weight"
            recipes.append(VectorRecipe(f"{ours}.{norm}", source, decoder.head_dim, decoder.norm_offset))
    if decoder.sinks:
        recipes.append(VectorRecipe(f"{ours}.sinks", f"{theirs}.sinks", decoder.num_attention_heads))
    return recipes


def _feed_forward(decoder: DecoderConfig, index: int, ours: str, theirs: str) -> list[LayerRecipe]:
    width, inner = decoder.hidden_size, decoder.inner_size(index)
    experts, biased = decoder.experts(index), decoder.mlp_bias
    if experts:
        name, source = f"{ours}.experts", theirs + ".experts.{}"  # the braces take each expert's number
    else:
        name, source = f"{ours}.ffn", theirs
    matrices = experts or 1
    gate_up = {f"{source}.gate_proj": inner, f"{source}.up_proj": inner}
    down = {f"{source}.down_proj": width}
    recipes: list[LayerRecipe] = [
        ProjectionRecipe(f"{name}_gate_up", width, gate_up, biased, aligned=True, matrices=matrices),
        ProjectionRecipe(f"{name}_down", inner, down, biased, matrices=matrices, own_inputs=experts > 0),
    ]
    if experts:
        recipes.append(VectorRecipe(f"{ours}.router", f"{theirs}.gate.weight", width, rows=experts))
    if experts and biased:
        recipes.append(VectorRecipe(f"{ours}.router_bias", f"{theirs}.gate.bias", experts))
    return recipes
