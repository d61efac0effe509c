"""Find the paths of memory circuits that belong to language skills, and test them.

circuitjax skills --model=distilbert/distilgpt2 --skills=previous_token --out=runs/skills

Run it again with another --delta or other --parts: the saved graphs are used again.
"""

import dataclasses
import textwrap

from absl import flags

from circuitjax.cli import options
from circuitjax.errors import InputError
from circuitjax.studies.skills.settings import CHOICES, PARTS, SkillSettings


def define(values: flags.FlagValues) -> None:
    """The command's flags."""
    defaults = SkillSettings()

    def choice(name: str, about: str) -> None:
        flags.DEFINE_enum(name, getattr(defaults, name), CHOICES[name], about, values)

    def count(name: str, about: str, least: int = 1) -> None:
        options.define_count(values, name, getattr(defaults, name), about, least)

    options.define_model(values, required=False)
    about = (
        "Of previous_token, induction, icl_sentiment, icl_qa, icl_object_counting and "
        "icl_colored_objects; NAME=FILE builds one from your text; FILE holds your own triples."
    )
    flags.DEFINE_list("skills", [], about, values)
    flags.DEFINE_string("graphs", None, "A graphs.npz to start from, instead of --skills.", values)
    options.define_out(values)
    choice("preset", "The paper's text or its authors' code.")
    count("num_examples", "The most samples of each skill. By default all your triples, else 20.")
    flags.DEFINE_list("sizes", [], "The same for single skills, as NAME=COUNT.", values)
    count("num_errors", "The most samples of each kind of wrong output.", least=0)
    choice("background", "Induction's: replace_last, drop_last, drop_first or replace_answer.")
    options.define_bos(values)
    about = "A skill path's effect is above this. By default 0.6 for induction, else 0.7."
    flags.DEFINE_float("delta", None, about, flag_values=values)
    about = "Keep only the high-effect cluster of the samples; --nocluster keeps all."
    flags.DEFINE_bool("cluster", True, about, values)
    choice("skill_graph", "The edges that are skill paths alone, or all those of skill paths.")
    about = f"The analyses to do, of {', '.join(PARTS)}."
    flags.DEFINE_list("parts", list(defaults.parts), about, values)
    count("num_eval", "The most samples of each skill in analyses that run the model.")
    count("num_strategy_texts", "Texts on which the search strategies are compared.")
    count("seed", "Of samples, clusters, random edges and resamples.", least=0)
    count("batch_size", "The most texts that are searched together.")


def run(values: flags.FlagValues) -> None:
    """Does what the folder lacks, and prints the findings."""
    names = [field.name for field in dataclasses.fields(SkillSettings)]
    sizes = [entry.rpartition("=") for entry in values.sizes]
    if not all(name and count.isdecimal() for name, _, count in sizes):
        raise InputError("Write --sizes as NAME=COUNT, such as induction=50,icl_qa=20.")
    given = options.named(values, names)
    given["sizes"] = {name: int(count) for name, _, count in sizes}
    settings = SkillSettings(**given)

    from circuitjax.reports import draw, skill_findings
    from circuitjax.studies.skills.study import study_skills

    source = options.find_model(values, dtype="float32") if values.model else None
    tables = study_skills(source, values.skills, settings, graphs=values.graphs, out=values.out)
    for finding in skill_findings.findings(tables):
        print(textwrap.fill(finding, 100, initial_indent="- ", subsequent_indent="  "))
    for caution in skill_findings.cautions(tables):
        print(textwrap.fill(caution, 100, initial_indent="! ", subsequent_indent="  "))
    draw.ensure_report(values.out)
    print(f"\nThe tables and report.html are in {values.out}")
