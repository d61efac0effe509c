import collections
import functools
import gc
import os
from pathlib import Path
from unittest import mock

import jax
import pytest
from huggingface_hub import constants

from circuitjax import doubts
from circuitjax.hardware import tuning
from circuitjax.models.model import find_model, load_model
from tests import tiny

# PyTorch's idle threads spin, which starves XLA's on a small machine.
os.environ.setdefault("OMP_NUM_THREADS", "1")

GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# `-m quick` runs the tests whose ids start with one of these. They may download nothing.
QUICK = (
    "tests/results/",
    "tests/memory/test_search.py::test_the_default_search_is_the_plain_one[gpt_neox",
    "tests/methods/test_families.py::test_each_edge_is_a_finite_difference_of_the_numpy_model[gemma2",
    "tests/methods/test_families.py::test_node_scores",
    "tests/models/test_block.py",
    "tests/models/test_parity.py::test_tiny_model",
    "tests/passes/test_sweep.py::test_sweep_matches_hooks",
    "tests/release/",
    "tests/reports/test_evidence.py",
    "tests/reports/test_page.py",
    "tests/runs/test_folder.py",
    "tests/runs/test_identity.py",
    "tests/studies/test_reuse_statistics.py",
    "tests/studies/test_skill_paths.py",
    "tests/tasks/test_reading.py",
    "tests/tasks/test_targets.py",
    "tests/test_properties.py",
)

# CI's second stage, `-m slow`: whole programs, several processes, and long runs on trained weights.
SLOW = (
    "circuitjax/api/",
    "circuitjax/studies/reuse/study.py",
    "circuitjax/studies/skills/study.py",
    "tests/cli/test_attribute.py::test_the_main_job",
    "tests/cli/test_check.py::test_a_trained_model",
    "tests/cli/test_check.py::test_without_torch",
    "tests/cli/test_evaluate.py::test_eap_igs_own_graph",
    "tests/cli/test_prune.py::test_a_killed_search",
    "tests/experiments/",
    "tests/features/test_circuits.py::test_the_reuse_study",
    "tests/hardware/test_bfloat16.py::test_smollm2",
    "tests/hardware/test_devices.py",
    "tests/memory/test_search.py::test_decisions_are_those_of_the_published_graph",
    "tests/methods/test_methods.py::test_eap_ig_matches",
    "tests/methods/test_methods.py::test_exact_patching_matches_the_reference",
    "tests/methods/test_places.py::test_relp_follows",
    "tests/methods/test_reference.py::test_edge_scores[accelerator",
    "tests/reports/test_browser.py",
    "tests/runs/test_resume.py::test_a_process_killed",
    "tests/runs/test_resume.py::test_signals",
    "tests/tasks/test_metrics.py::test_gpt2",
    "tests/test_examples.py",
    "tests/test_manual.py::test_a_pages_examples",
    "tests/test_manual.py::test_the_example",
    "tests/test_tutorial.py",
)
# The tests of these folders that run on each core family are slow for those of `tiny.SLOW`.
BY_FAMILY = ("tests/api/", "tests/hardware/", "tests/inside/", "tests/methods/", "tests/passes/")


def pytest_addoption(parser):
    about = "Compile with XLA's optimizations on, as users do. It is meant for `-m optimized`."
    parser.addoption("--optimized", action="store_true", help=about)


def pytest_configure(config):
    """Compiling is most of the suite's time, so by default it skips XLA's optimizations."""
    gc.set_threshold(50_000)  # Tracing makes many objects, and few are garbage.
    is_optimized = config.getoption("--optimized")
    jax.config.update("jax_disable_most_optimizations", not is_optimized)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    with mock.patch.dict(os.environ, tiny.ONE_THREAD if is_optimized else tiny.QUICK_COMPILES):
        jax.devices()  # Reads the flags.
    # All workers, their child processes and later runs share the kernels, apart from the user's.
    folder = str(config.rootpath / ".pytest_cache" / "kernels")
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", folder)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    families = collections.defaultdict(set)
    for item in items:
        families[item.nodeid.partition("[")[0]].add(family_of(item))
    for item in items:
        is_of_each = families[item.nodeid.partition("[")[0]] >= set(tiny.CORE)
        is_spare = is_of_each and item.nodeid.startswith(BY_FAMILY) and family_of(item) in tiny.SLOW
        if is_spare or item.nodeid.startswith(SLOW):
            item.add_marker("slow")
        elif item.nodeid.startswith(QUICK):
            item.add_marker("quick")
        if item.get_closest_marker("oracle") and family_of(item) in tiny.OPTIMIZED:
            item.add_marker("optimized")


def family_of(item):
    return getattr(item, "callspec", None) and item.callspec.params.get("family")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with doubts.accepting([name for mark in item.iter_markers("accept") for name in mark.args]):
        return (yield)


@pytest.fixture(autouse=True)
def no_download_in_a_quick_test(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("quick"):
            assert not {"gpt2", "smollm_source"} & set(request.fixturenames)
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            patch.setattr(constants, "HF_HUB_CACHE", str(tmp_path_factory.getbasetemp() / "empty"))
        yield


@pytest.fixture(autouse=True)
def figures_are_made_and_not_drawn(request):
    """Drawing takes most of a report's time, so only the tests marked `draws` do it."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("draws"):
            patch.setattr("circuitjax.reports.page._save_figure", lambda *_: "")
        yield


@pytest.fixture(scope="module", autouse=True)
def room_for_more_kernels():
    """Compiled kernels take memory and memory maps. Linux allows a process 65,530 of those."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 12_000:
        jax.clear_caches()
        gc.unfreeze()


@pytest.fixture(autouse=True)
def older_objects_frozen():
    """JAX's caches hold millions of objects, which every collection would visit again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=[tuning.CPU, tuning.ACCELERATOR], ids=lambda record: record.name)
def record(request):
    """Each tuning record. A test that takes it holds an accelerator's path to the same oracle."""
    return request.param


@pytest.fixture(scope="session")
def gpt2():
    return load_model(GPT2)


@pytest.fixture(scope="session")
def smollm_source():
    """The config and tokenizer, without the weights."""
    return find_model(SMOLLM)


@pytest.fixture(scope="session")
def data():
    """This project's reference values."""
    return Path(__file__).parent / "data"


@pytest.fixture(scope="session")
def reference_data():
    """Other people's files, which are not in the repository."""
    folder = os.environ.get("CIRCUITJAX_REFERENCE_DATA")
    if not folder:
        pytest.skip("CIRCUITJAX_REFERENCE_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def pair_of(tmp_path_factory):
    """A family's tiny model, and the same weights in Hugging Face's code."""

    @functools.cache
    def load(family):
        reference = tiny.hugging_face(family)
        return load_model(tiny.save(reference, tmp_path_factory.mktemp(family))), reference

    return load
