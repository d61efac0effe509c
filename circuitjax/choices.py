"""The values that a setting may take. Flags and checks both read them, so this imports nothing."""

LEVELS = ("node", "edge", "neuron", "expert", "feature")
SPAN_MEANS = ("span_mean", "corrupted_span_mean")
ABLATIONS = ("zero", "mean", "counterfactual", *SPAN_MEANS)
BY = ("position", "span")
DTYPES = ("float32", "bfloat16")
BOS_MODES = ("auto", "always", "never")
METRICS = ("logit_diff", "logprob", "logprob_diff", "prob_diff", "kl")
CIRCUIT_RANKINGS = ("absolute", "helpful")
ALIGNMENTS = ("refuse", "end", "spans")
CHECKS = ("minimality", "completeness", "stability")
HELPFUL_SIGNS = ("auto", "positive", "negative")

# Of `load_task`: a benchmark's way to write prompts and answers.
TASK_PRESETS = ("mib",)

# Of both papers' studies: the paper's text, or its authors' code.
PRESETS = ("paper", "authors")

# Of memory circuits and their search.
SENDERS = ("live", "layer0")
ORDERS = ("breadth1", "breadth2", "breadth3", "breadth4", "depth")
CRITERIA = ("top", "loss_increase", "loss_ratio")
KEY_EDGES = 10  # A key receiver gets more skill edges than this.

# Places that circuitjax names itself: the start token, a prompt's last token, any answer tokens
# that are fed to the model, and in a circuit, the positions that none of its other places cover.
BOS, END, ANSWER, OTHER = "BOS", "END", "ANSWER", "OTHER"
