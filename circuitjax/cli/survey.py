"""Stream a corpus through a model, for its loss, each site's mean, and what neurons fire on.

circuitjax survey --model=openai-community/gpt2 --data=lines.txt --sites=m3.neurons --out=runs/s

Give the folder as --ablation to any command, to replace removed parts with their means here.
"""

from pathlib import Path

from absl import flags

from circuitjax.cli import options
from circuitjax.cli.declare import definer
from circuitjax.requests.calls import SurveyRequest

FLAGS = options.MODEL | options.TEXTS | options.command_flags(SurveyRequest)
define = definer(FLAGS)


def run(values: flags.FlagValues) -> None:
    """Surveys what the folder lacks, and prints the loss."""
    options.check_texts(values)

    from circuitjax.api.survey import Surveying
    from circuitjax.cli import loading
    from circuitjax.tasks.corpus import TextFile

    source, how = loading.find_model(values), (values.columns, values.encoding, values.lines)
    typed = (values.text or [])[: values.num_examples]
    texts = TextFile(Path(values.data), *how, values.num_examples) if values.data else typed
    job = Surveying(source, texts, options.request_of(values, SurveyRequest))
    if found := loading.run_or_plan(values, source, job):
        print(
            f"The loss is {found.loss:.4f} nats, over {found.num_tokens:,} tokens of "
            f"{found.num_texts:,} texts."
        )
        loading.report(values, "The means, the top examples")
