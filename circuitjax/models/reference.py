"""The same checkpoint in Hugging Face's own code, for `circuitjax check`. It needs torch."""

import importlib.util
from typing import Any

import numpy as np

from circuitjax.models.families import FAMILIES
from circuitjax.models.loading import tensors, weights
from circuitjax.models.model import Model


def is_installed(package: str) -> bool:
    """Whether a package could be imported."""
    return importlib.util.find_spec(package) is not None


def logits(model: Model, tokens_T: np.ndarray) -> np.ndarray:
    """Its logits in float32 arithmetic, from weights that are held in the model's dtype.

    PEFT applies an adapter. Without PEFT, the reference takes the weights as they are merged here.
    """
    import torch
    from torch.nn.utils import parametrize

    class Widen(torch.nn.Module):
        def forward(self, weight: torch.Tensor) -> torch.Tensor:
            return weight.float()

    reference = _base(model)
    if model.adapter:
        reference = _adapted(reference, model)
    for module in list(reference.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            parametrize.register_parametrization(module, name, Widen(), unsafe=True)
    with torch.no_grad():
        return reference.eval()(torch.tensor(tokens_T[None])).logits[0].numpy()


def _base(model: Model) -> Any:
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    options = {"dtype": getattr(torch, model.dtype), "attn_implementation": "eager"}
    if model.config.n_experts:  # The grouped product there takes only some widths.
        options["experts_implementation"] = "eager"
    stored = tensors.locate(weights.weight_files(model.folder), "").values()
    is_wrapped = any(tensor.key != tensors.unwrapped(tensor.key) for tensor in stored)
    if not (is_wrapped or model.adapter):
        return transformers.AutoModelForCausalLM.from_pretrained(model.folder, **options)
    # Given the folder, transformers would leave wrapped weights random, and might add an adapter.
    import safetensors.torch

    files = map(safetensors.torch.load_file, weights.weight_files(model.folder))
    state = {tensors.unwrapped(key): value for file in files for key, value in file.items()}
    config = transformers.AutoConfig.from_pretrained(model.folder)
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return kind.from_pretrained(None, config=config, state_dict=state, **options)


def _adapted(reference: Any, model: Model) -> Any:
    import torch

    assert model.adapter is not None
    if reference.config.get_text_config().vocab_size != model.config.vocab_size:
        reference.resize_token_embeddings(model.config.vocab_size, mean_resizing=False)
    if is_installed("peft"):
        import peft

        return peft.PeftModel.from_pretrained(reference, model.adapter.folder, torch_device="cpu")
    merged = weights.stored_tensors(model.folder, model.config, model.adapter)
    prefixes = FAMILIES[model.config.family].prefixes
    for name, before in list(reference.named_parameters(remove_duplicate=False)):
        if tensor := merged.get(tensors.without_prefix(name, *prefixes)):
            owner, _, kind = name.rpartition(".")
            after = torch.tensor(tensor.values().astype(np.float32), dtype=before.dtype)
            setattr(reference.get_submodule(owner), kind, torch.nn.Parameter(after))
    return reference
