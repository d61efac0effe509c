"""Attribution graphs over transcoders: ours, a hand-written PyTorch one, and circuit-tracer's.

Each tool makes and prunes the whole graph of the same prompts. Our case writes the random model and
the set that the others read. Each function imports its own tool, since a peer has none of ours.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from . import timing, workload
from .workload import Job

WIDTH, HEADS, KV_HEADS, HEAD, VOCAB = 576, 9, 3, 64, 8192
SIZE, ACTIVE = 4096, 12  # With 12 layers and 16 tokens, a graph has 2,160 features.
_TARGETS_AT_ONCE = 64


def ours(job: Job, top_n: int | None = None) -> dict[str, Any]:
    """It also tests each graph by ablation, which the others do not."""
    import circuitjax

    if not (folder := _folder(job)).exists():
        _write(folder, job)
    model = circuitjax.load_model(folder)
    options = {"dictionary": circuitjax.load_dictionary(model, folder / "set"), "top_n": top_n}

    def work() -> Any:
        return circuitjax.explain(model, _prompts(job), accept="poor_dictionary", **options)

    found, rates = timing.measure(work, job.count, job.repeats)
    rows = []
    for graph in found if top_n is None else ():
        kinds = graph.neuron >= 0, graph.is_error, graph.layer < 0, graph.layer == graph.layer[-1]
        order = np.concatenate([*map(np.flatnonzero, kinds)])
        rows.append(_fingerprint(graph.matrix()[np.ix_(order, order)]))
    return {"examples": job.count, **rates, "edges": len(found[0].weight), "rows": np.array(rows)}


def hooks(job: Job) -> dict[str, Any]:
    """One forward pass, and then only the value path of the layers and positions that matter."""
    import safetensors.torch
    import torch
    import transformers

    folder, depth = _folder(job), job.layers or 12
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    sets = [
        safetensors.torch.load_file(folder / f"set/layer_{i}.safetensors") for i in range(depth)
    ]
    layers, seen = model.model.layers, dict[Any, Any]()
    for module in model.modules():
        if module is model.model.norm or any(module in each.children() for each in layers):
            module.register_forward_hook(lambda m, x, y: seen.update({m: (x, y)}))

    def factor(norm: Any) -> Any:
        return norm.weight * torch.rsqrt(seen[norm][0][0][0].square().mean(-1, True) + 1e-6)

    @torch.no_grad()
    def graph(tokens: list[int]) -> Any:
        chances = model(torch.tensor([tokens]), logits_to_keep=1).logits[0, 0].softmax(-1).topk(10)
        length, written, reads = len(tokens), [], []
        for layer, own in zip(layers, sets, strict=True):
            top = (seen[layer.post_attention_layernorm][0][0][0, 1:] @ own["W_enc"].T).topk(ACTIVE)
            index_TE, order = top.indices.sort()
            features_TED = top.values.gather(1, order)[..., None] * own["W_dec"][index_TE]
            error_TD = seen[layer.mlp][1][0, 1:] - features_TED.sum(1)
            written.append(torch.cat([features_TED, error_TD[:, None]], 1))
            reads.append(own["W_enc"][index_TE].flatten(0, 1))
        unembedding = model.lm_head.weight
        reads.append(
            (unembedding[chances.indices] - unembedding.mean(0)) * factor(model.model.norm)[-1]
        )
        each, errors = len(reads[0]), depth * len(reads[0])
        size = errors + (depth + 1) * length + 10
        matrix, embedded_TD = torch.zeros(size, size), model.model.embed_tokens.weight[tokens]
        factors = [factor(layer.input_layernorm)[:, None] for layer in layers]
        for top, read_RD in enumerate(reads):
            at_R = (
                torch.arange(each) // ACTIVE + 1 if top < depth else torch.full((10,), length - 1)
            )
            for batch in torch.arange(len(at_R)).split(_TARGETS_AT_ONCE):
                end, rows = (
                    int(at_R[batch].max()) + 1,
                    batch + (top * each if top < depth else size - 10),
                )
                grad_TRD = torch.zeros(end, len(batch), WIDTH)
                grad_TRD[at_R[batch], range(len(batch))] = read_RD[batch]
                for i in reversed(range(min(top + 1, depth))):
                    if i < top:
                        found_RTE = (written[i][: end - 1] @ grad_TRD[1:].mT).permute(2, 0, 1)
                        first, error = i * each, errors + i * length
                        matrix[rows, first : first + (end - 1) * ACTIVE] = found_RTE[
                            ..., :-1
                        ].flatten(1)
                        matrix[rows, error + 1 : error + end] = found_RTE[..., -1]
                    attention = layers[i].self_attn
                    z = (grad_TRD @ attention.o_proj.weight).view(
                        end, len(batch), KV_HEADS, -1, HEAD
                    )
                    pattern = seen[attention][1][1][0, :, :end, :end].unflatten(0, (KV_HEADS, -1))
                    v = torch.einsum("gjtu,trgjk->urgk", pattern, z).flatten(2)
                    grad_TRD.addcmul_(v @ attention.v_proj.weight, factors[i][:end])
                first = errors + depth * length
                matrix[rows, first : first + end] = (grad_TRD @ embedded_TD[:end, :, None])[
                    ..., 0
                ].T
        _prune(matrix, chances.values, depth)
        return matrix.numpy()

    return _measured(job, graph)


def tracer(job: Job) -> dict[str, Any]:
    """PyPI's circuit-tracer, which is a third party's fork of the official code."""
    import torch
    import transformers
    from circuit_tracer import attribute
    from circuit_tracer.graph import prune_graph
    from circuit_tracer.replacement_model import replacement_model_transformerlens as lens
    from circuit_tracer.transcoder.activation_functions import TopK
    from circuit_tracer.transcoder.single_layer_transcoder import load_transcoder_set
    from transformer_lens import HookedTransformerConfig, loading_from_pretrained

    folder, depth = _folder(job), job.layers or 12
    paths = {i: str(folder / f"set/layer_{i}.safetensors") for i in range(depth)}
    eager: dict[str, Any] = {"lazy_encoder": False, "lazy_decoder": False}
    transcoders = load_transcoder_set(paths, "random", "hook_resid_mid", "hook_mlp_out", **eager)
    for each in transcoders:
        each.activation_function = TopK(ACTIVE)
    sizes = {"n_heads": HEADS, "n_key_value_heads": KV_HEADS, "d_mlp": 1536, "d_vocab": VOCAB}
    llama = {"act_fn": "silu", "normalization_type": "RMS", "gated_mlp": True, "final_rms": True}
    rotary = {"positional_embedding_type": "rotary", "rotary_dim": HEAD, "eps": 1e-6}
    config = HookedTransformerConfig(depth, WIDTH, 2048, HEAD, **sizes, **llama, **rotary)
    model = lens.TransformerLensReplacementModel(config)
    model.tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=f"{folder}/tokenizer.json"
    )
    model.tokenizer.bos_token = model.tokenizer.convert_ids_to_tokens(0)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.load_state_dict(loading_from_pretrained.convert_llama_weights(reference, config), False)
    model._configure_replacement_model(transcoders)

    def graph(tokens: list[int]) -> Any:
        found = attribute(torch.tensor(tokens), model, batch_size=_TARGETS_AT_ONCE)
        prune_graph(found)
        return found.adjacency_matrix.numpy()

    return _measured(job, graph)


def _measured(job: Job, graph: Any) -> dict[str, Any]:
    found, rates = timing.measure(lambda: [*map(graph, _prompts(job))], job.count, job.repeats)
    return {"examples": job.count, **rates, "rows": np.array([*map(_fingerprint, found)])}


def _prune(matrix: Any, chances: Any, depth: int) -> Any:
    """The edges that the two cuts by influence keep."""

    def flows(matrix: Any) -> tuple[Any, Any]:
        shares = matrix.abs() / matrix.abs().sum(1, True).clamp(min=1e-10)
        reach = chances @ shares[-len(chances) :]
        total = reach.clone()
        for _ in range(depth):
            total += (reach := reach @ shares)
        return shares, total

    def reaching(scores: Any, share: float) -> Any:
        falling = scores[scores > 0].sort(descending=True).values
        return scores >= falling[(falling.cumsum(0) < share * falling.sum()).sum()]

    kept = reaching(flows(matrix)[1], 0.8)
    kept[-len(chances) :] = True
    shares, influence = flows(matrix[kept][:, kept])
    influence[-len(chances) :] = chances
    return reaching(shares * influence[:, None], 0.98)


def _fingerprint(matrix: np.ndarray) -> np.ndarray:
    """Each node's edges in, summed with weights that differ from source to source."""
    return matrix @ np.cos(np.arange(len(matrix)))


def _prompts(job: Job) -> list[list[int]]:
    drawn = np.random.default_rng(0).integers(300, VOCAB, (job.count, job.tokens - 1))
    return [[0, *row] for row in drawn.tolist()]


def _folder(job: Job) -> Path:
    return workload.folder() / f"transcoders_{job.layers or 12}"


def _write(folder: Path, job: Job) -> None:
    from . import checkpoint

    depth, rng = job.layers or 12, np.random.default_rng(0)
    settings = {"model_type": "llama", "num_hidden_layers": depth, "hidden_size": WIDTH}
    settings |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    settings |= {"intermediate_size": 1536, "vocab_size": VOCAB, "rms_norm_eps": 1e-6}
    checkpoint.write(folder, settings, "float32")
    first = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": min(first, key=first.get)})
    )
    (folder / "set").mkdir()
    config = "model_kind: transcoder_set\nactivation: topk\nfeature_input_hook: hook_resid_mid\n"
    (folder / "set/config.yaml").write_text(
        f"{config}feature_output_hook: hook_mlp_out\nk: {ACTIVE}"
    )
    for layer in range(depth):
        matrices = rng.standard_normal((2, SIZE, WIDTH), np.float32) / WIDTH**0.5
        own = {"W_enc": matrices[0], "W_dec": matrices[1], "b_enc": np.zeros(SIZE, "f4")}
        own["b_dec"] = np.zeros(WIDTH, "f4")
        safetensors.numpy.save_file(own, folder / f"set/layer_{layer}.safetensors")
