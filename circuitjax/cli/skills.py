"""Find the paths of memory circuits that belong to language skills, and test them.

circuitjax skills --model=distilbert/distilgpt2 --skills=previous_token --out=runs/skills

Run it again with another --delta or other --parts: the saved graphs are used again.
"""

import warnings

from absl import flags

from circuitjax.cli import options
from circuitjax.cli.declare import Flag, definer, flags_of
from circuitjax.errors import Caution, InputError
from circuitjax.studies.skills.settings import SkillSettings

_SETTINGS = flags_of(SkillSettings)
FLAGS = {
    **options.MODEL,
    **options.MESSAGES,
    "model": options.MODEL["model"]._replace(required=False),  # --graphs needs no model.
    "skills": Flag(
        [],
        "The skills to study: previous_token, induction, icl_sentiment, icl_qa, "
        "icl_object_counting or icl_colored_objects. NAME=FILE builds that skill from your text, "
        "and FILE alone holds your own triples.",
    ),
    "graphs": Flag(str, "A graphs.npz to start from, instead of --skills."),
    **options.OUT,
    **_SETTINGS,
}
define = definer(FLAGS)


def run(values: flags.FlagValues) -> None:
    """Does what the folder lacks, and prints the findings."""
    sizes = [entry.rpartition("=") for entry in values.sizes]
    if not all(name and count.isdecimal() for name, _, count in sizes):
        raise InputError("Write --sizes as NAME=COUNT, such as induction=50,icl_qa=20.")
    given = options.named(values, _SETTINGS)
    given["sizes"] = {name: int(count) for name, _, count in sizes}
    settings = SkillSettings(**given)

    from circuitjax.api.prune import Prune
    from circuitjax.cli import loading
    from circuitjax.memory.search.plan import Strategy
    from circuitjax.reports.memory import skill_findings
    from circuitjax.studies.skills.study import SkillStudy

    source = loading.find_model(values, dtype="float32") if values.model else None
    if values.dry_run and not (source and (values.skills or values.prompt_tokens)):
        raise InputError("--dry_run plans the searches, which need --model and --skills.")
    if source and values.prompt_tokens:
        names = [entry.partition("=")[0] for entry in values.skills] or [""]
        count = sum(settings.size_of(name) or 20 for name in names)
        pairs = loading.placeholder_task(values, source, 3 * count, 0).examples
        texts = [pair.clean for pair in pairs]  # Three for each sample, all as long as the longest.
        loading.run_or_plan(values, source, Prune(source, texts, Strategy(), settings.batch_size))
        return
    job = SkillStudy.of(source, values.skills, settings, values.graphs)
    warnings.simplefilter("ignore", Caution)
    if tables := loading.run_or_plan(values, source, job):
        said = [*skill_findings.answer(tables), *skill_findings.findings(tables)]
        options.print_findings(said, skill_findings.cautions(tables))
        loading.report(values, "The tables")
