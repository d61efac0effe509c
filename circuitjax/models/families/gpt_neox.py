"""GPT-NeoX, the architecture of Pythia."""

from circuitjax.models.families import family, llama, rope
from circuitjax.models.families.family import Family, Layout, Settings, as_stored, transposed
from circuitjax.parts.config import Config


def _config(settings: Settings) -> Config:
    d_head = settings["hidden_size"] // settings["num_attention_heads"]
    stated = rope.read(settings)
    family.require(settings, "head_dim", d_head, None)
    return llama.config(
        {**settings, "num_key_value_heads": None, "rms_norm_eps": settings["layer_norm_eps"]},
        norm="layer",
        rotary=rope.rotary(stated, int(d_head * stated["partial_rotary_factor"])),
        gated=False,
        parallel=settings["use_parallel_residual"],
        mlp_bias=True,
    )


def _check(settings: Settings) -> None:
    """Only transformers 4 reads these keys, so they must agree with those that 5 reads."""
    rope = settings.get("rope_parameters") or {}
    for key, older, usual in (
        ("rope_theta", "rotary_emb_base", 10_000),
        ("partial_rotary_factor", "rotary_pct", 0.25),
    ):
        family.require(settings, key, rope.get(key, settings.get(older, usual)), None)


def _third(index: int) -> Layout:
    """The fused projection's outputs are [head, 3, head size]."""

    def layout(array: family.Tensor, config: Config) -> family.Tensor:
        inputs = array.shape[1:]
        return array.reshape(config.n_heads, 3, -1, *inputs)[:, index].reshape(-1, *inputs).T

    return layout


GPT_NEOX = Family(
    config=_config,
    check=_check,
    prefixes=("gpt_neox.",),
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
