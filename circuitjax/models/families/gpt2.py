"""GPT-2."""

from circuitjax.models.families import family
from circuitjax.models.families.family import Family, Layout, Settings, as_stored
from circuitjax.parts.config import Config


def _config(settings: Settings) -> Config:
    family.require(settings, "add_cross_attention", False)
    d_model, n_heads = settings["n_embd"], settings["n_head"]
    d_head = d_model // n_heads
    return Config(
        family="gpt2",
        n_layers=settings["n_layer"],
        n_heads=n_heads,
        n_kv_heads=n_heads,
        d_model=d_model,
        d_head=d_head,
        d_mlp=settings.get("n_inner") or 4 * d_model,
        vocab_size=settings["vocab_size"],
        max_positions=settings["n_positions"],
        activation=family.activation(settings, "activation_function"),
        norm="layer",
        norm_eps=settings["layer_norm_epsilon"],
        tied=settings["tie_word_embeddings"],
        attention_scale=d_head**-0.5 if settings["scale_attn_weights"] else 1.0,
        scale_by_inverse_layer=settings["scale_attn_by_inverse_layer_idx"],
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
    )


def _third(index: int) -> Layout:
    """The fused projection holds all queries, then all keys, then all values."""
    return lambda array, config: array.reshape(*array.shape[:-1], 3, -1)[..., index, :]


GPT2 = Family(
    config=_config,
    prefixes=("transformer.",),
    buffers=r"h\.\d+\.attn\.(bias|masked_bias)",
    modules={
        "embedding": ("wte", as_stored),
        "positions": ("wpe", as_stored),
        "attn_in_norm": ("h.{}.ln_1", as_stored),
        "q": ("h.{}.attn.c_attn", _third(0)),
        "k": ("h.{}.attn.c_attn", _third(1)),
        "v": ("h.{}.attn.c_attn", _third(2)),
        "out": ("h.{}.attn.c_proj", as_stored),
        "mlp_in_norm": ("h.{}.ln_2", as_stored),
        "up": ("h.{}.mlp.c_fc", as_stored),
        "down": ("h.{}.mlp.c_proj", as_stored),
        "final_norm": ("ln_f", as_stored),
        "head": ("lm_head", as_stored),
    },
)
