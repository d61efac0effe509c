"""Flags that several commands share. Importing this is quick, so that `--help` is too."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from absl import flags

from circuitjax.method import CHOICES, Method

if TYPE_CHECKING:
    from circuitjax.models.model import Source


def define_model(values: flags.FlagValues, *, required: bool = True) -> None:
    """--model, --revision and --dtype."""
    about = "A hub id, a Hugging Face folder or a .toml model card."
    flags.DEFINE_string("model", None, about, values, required=required)
    flags.DEFINE_string("revision", None, "A branch, tag or commit on the hub.", values)
    about = "Of the weights. By default a card's, or else float32."
    flags.DEFINE_enum("dtype", None, ["float32", "bfloat16"], about, values)


def define_out(values: flags.FlagValues) -> None:
    """--out."""
    flags.DEFINE_string("out", None, "The folder for the run's files.", values, required=True)


def define_bos(values: flags.FlagValues, default: str | None = "auto") -> None:
    """--bos."""
    about = "Whether prompts start with a BOS token; auto follows the tokenizer."
    flags.DEFINE_enum("bos", default, ["auto", "always", "never"], about, values)


def define_integration(values: flags.FlagValues) -> None:
    """--ig_steps and --ig_over."""
    define_count(values, "ig_steps", Method.ig_steps, "eap_ig: the points on the path.")
    about = "eap_ig: what moves. Activations move one sublayer at a time, which costs far more."
    flags.DEFINE_enum("ig_over", Method.ig_over, CHOICES["ig_over"], about, values)


def define_count(
    values: flags.FlagValues, name: str, default: int | None, about: str, least: int = 1
) -> None:
    """A whole number with a lower bound."""
    flags.DEFINE_integer(name, default, about, lower_bound=least, flag_values=values)


def named(values: flags.FlagValues, names: Iterable[str]) -> dict[str, Any]:
    """Some flags, as keyword arguments."""
    return {name: values[name].value for name in names}


def find_model(values: flags.FlagValues, dtype: str | None = None) -> "Source":
    """The model that the flags name, with its weights not yet read. `dtype` is a default."""
    from circuitjax.models import model

    return model.find_model(values.model, revision=values.revision, dtype=values.dtype or dtype)


def model_settings(source: "Source") -> dict[str, Any]:
    """What identifies a model among a run's settings."""
    return {"model": source.name, "model_commit": source.commit, "dtype": source.dtype}
