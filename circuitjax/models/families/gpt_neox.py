"""GPT-NeoX, the architecture of Pythia."""

from circuitjax.models.families import family, rope
from circuitjax.models.families.family import Family, Layout, Settings, as_stored, transposed
from circuitjax.parts.config import Config


def _config(settings: Settings) -> Config:
    n_heads = settings["num_attention_heads"]
    d_head = settings["hidden_size"] // n_heads
    defaults = {"rope_theta": 10_000, "partial_rotary_factor": 0.25}
    stated = {**defaults, **rope.read(settings, "rotary_emb_base", "rotary_pct")}
    # Only transformers 4 reads these keys, so they must agree with the others.
    for key in defaults:
        family.require(settings, key, stated[key], None)
    family.require(settings, "head_dim", d_head, None)
    return Config(
        family="gpt_neox",
        n_layers=settings["num_hidden_layers"],
        n_heads=n_heads,
        n_kv_heads=n_heads,
        d_model=settings["hidden_size"],
        d_head=d_head,
        d_mlp=settings["intermediate_size"],
        vocab_size=settings["vocab_size"],
        max_positions=settings.get("max_position_embeddings", 2048),
        activation=family.activation(settings, "hidden_act", "gelu"),
        norm="layer",
        norm_eps=settings.get("layer_norm_eps", 1e-5),
        tied=settings.get("tie_word_embeddings", False),
        attention_scale=d_head**-0.5,
        rotary=rope.rotary(stated, int(d_head * stated["partial_rotary_factor"])),
        parallel=settings.get("use_parallel_residual", True),
        qkv_bias=settings.get("attention_bias", True),
        out_bias=settings.get("attention_bias", True),
        mlp_bias=True,
    )


def _third(index: int) -> Layout:
    """The fused projection's outputs are [head, 3, head size]."""

    def layout(array: family.Tensor, config: Config) -> family.Tensor:
        inputs = array.shape[1:]
        return array.reshape(config.n_heads, 3, -1, *inputs)[:, index].reshape(-1, *inputs).T

    return layout


GPT_NEOX = Family(
    config=_config,
    prefix="gpt_neox.",
    buffers=r"layers\.\d+\.attention\.(bias|masked_bias|rotary_emb\.inv_freq)",
    modules={
        "embedding": ("embed_in", as_stored),
        "attn_in_norm": ("layers.{}.input_layernorm", as_stored),
        "q": ("layers.{}.attention.query_key_value", _third(0)),
        "k": ("layers.{}.attention.query_key_value", _third(1)),
        "v": ("layers.{}.attention.query_key_value", _third(2)),
        "out": ("layers.{}.attention.dense", transposed),
        "mlp_in_norm": ("layers.{}.post_attention_layernorm", as_stored),
        "up": ("layers.{}.mlp.dense_h_to_4h", transposed),
        "down": ("layers.{}.mlp.dense_4h_to_h", transposed),
        "final_norm": ("final_layer_norm", as_stored),
        "head": ("embed_out", as_stored),
    },
)
