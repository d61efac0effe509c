"""What every program does around its work: flags, help, signals, the compilation cache, errors."""

import atexit
import contextlib
import errno
import inspect
import io
import logging
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from absl import flags

from circuitjax.cli import options
from circuitjax.doubts import accepting
from circuitjax.errors import InputError, InputWarning

_CACHE_BYTES = 2 * 10**9
_CARRIES_ON = "The same command carries on from what was saved."
_GRACE_S = 5  # How long a command has to stop by itself. Every file is whole, so a kill is safe.

# Flags that few runs need, and that only `--helpfull` lists.
_RARE_FLAGS = (
    *options.DEVICES,
    *("revision", "counterfactual", "digits", "encoding", "shared_kv", "seed", "batch_size"),
    *("columns", "skip_invalid", "spot_check", "prefill", "dtype", "bos", "align", "helpful"),
    *("ig_steps", "ig_over", "against", "objective", "sparsity", "train_steps"),
    *("score", "reuse_formula", "accuracy", "split", "num_controls", "only_capable"),
    *("accept", "per_example", "contrastive", "unrelated_control"),
    *("senders", "receivers", "mlp_norms", "loss_bound"),
    *("background", "skill_graph", "num_strategy_texts", "num_errors", "num_random", "checks"),
    *("edit", "messages", "sizes", "max_tokens"),
)


def run(
    usage: str,
    define: Callable[[flags.FlagValues], None],
    work: Callable[..., None],
    arguments: Sequence[str] | None = None,
) -> None:
    """Parses the flags that `define` adds, then calls `work(flags, *positional_arguments)`."""
    arguments = sys.argv[1:] if arguments is None else arguments
    values = flags.FlagValues()
    values.set_gnu_getopt()
    define(values)
    if {"-h", "--help", "--helpfull"} & set(arguments):
        print(_help(usage, values, full="--helpfull" in arguments))
        return
    try:
        positional = values(["circuitjax", *arguments])[1:]
        try:
            inspect.signature(work).bind(values, *positional)
        except TypeError as error:
            raise InputError(
                f"{str(error).capitalize()}. Besides the flags, the command got {positional}. "
                "Write flags as --name=value; --help lists them."
            ) from None
        accepted = accepting(values.accept if "accept" in values else ())
        with accepted, _prepared(values):
            work(values, *positional)
    except KeyboardInterrupt:  # It came before the handlers were set.
        _fail(128 + signal.SIGINT)
    except Exception as error:
        if isinstance(error.__context__, SystemExit):  # An import turned a signal into this error.
            _fail(error.__context__.code or 1)
        if message := _message(error):
            _fail(f"Error: {message}")
        if _is_shared():
            _fail(traceback.format_exc())
        raise


def _message(error: BaseException) -> str | None:
    """What to tell the user in place of a traceback, unless the error is circuitjax's own fault."""
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{error}\nFree some space. {_CARRIES_ON}"
    if isinstance(error, flags.Error | InputError | OSError):
        return str(error)
    if "Unsupported algorithm on the current device" in str(error):
        return "This device lacks that --matmul_precision. BF16_BF16_F32_X3 needs Ampere or later."
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        cause = str(error).partition("\n")[0]
        remedy = "Use more --model_shards, or a smaller --batch_size if this job takes one."
        return f"Out of memory: {cause}\n{remedy} What was saved is kept."
    return None


def _help(usage: str, values: flags.FlagValues, *, full: bool) -> str:
    """The usage, then the flags. absl's own listing sorts them, and takes three lines for each."""
    hidden = [] if full else [name for name in _RARE_FLAGS if name in values]
    lines = [usage.strip(), ""]
    for flag in (values[name] for name in values if name not in hidden):
        name = f"[no]{flag.name}" if flag.default is True else flag.name
        default = f" [{str(flag.default_as_str)[1:-1]}]" if flag.default else ""
        line = f"--{name}: {flag.help}{default}"
        lines.append(flags.text_wrap(line, 100, indent="      ", firstline_indent="  "))
    if hidden:
        lines += ["", f"--helpfull adds {len(hidden)} rarer flags, such as --dry_run."]
    return "\n".join(lines).strip()


def _stop(number: int, _: object) -> NoReturn:
    """Exits on a signal, even if a library or the garbage collector swallows the exception."""
    print(f"Interrupted. {_CARRIES_ON}", file=sys.stderr, flush=True)
    deadline = threading.Timer(_GRACE_S, os._exit, [128 + number])
    deadline.daemon = True
    deadline.start()
    atexit.register(os._exit, 128 + number)  # A compilation that goes on would crash a clean exit.
    sys.unraisablehook = lambda _: os._exit(128 + number)
    _fail(128 + number)


def _is_shared() -> bool:
    """Whether several processes share the run. It imports nothing, as JAX may not be loaded."""
    cluster = sys.modules.get("circuitjax.hardware.cluster")
    return cluster is not None and cluster.is_shared()


def _fail(status: str | int) -> NoReturn:
    if not _is_shared():
        sys.exit(status if isinstance(status, str) else int(status))
    # A clean exit would wait minutes for the other processes, which wait for this one.
    print(status if isinstance(status, str) else "", file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(1 if isinstance(status, str) else status)


@contextlib.contextmanager
def _prepared(values: flags.FlagValues) -> Iterator[None]:
    """Sets up logging, caches, processes and signals, which a library must leave alone."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows, a pipe lacks most characters.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    for name, value in ("TRANSFORMERS_VERBOSITY", "error"), ("TF_CPP_MIN_LOG_LEVEL", "3"):
        os.environ.setdefault(name, value)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    for name in ("jax", "matplotlib"):
        logging.getLogger(name).setLevel(logging.ERROR)
    logging.getLogger("jax._src.xla_bridge").setLevel(logging.WARNING)  # It tells of an unused GPU.

    import jax

    from circuitjax import storage
    from circuitjax.hardware import cluster, devices, sharding

    with contextlib.ExitStack() as stack:
        if "matmul_precision" in values:
            options.check_dry_run(values)
            options.read_messages(values)
            place = values.coordinator, values.num_processes, values.process_id
            if values.distributed or place != (None, None, None):
                cluster.join(*place)  # This must come before any use of the devices.
                # The processes agree on the hardware now, while they are surely in step.
                devices.Hardware.of(sharding.make_mesh())
            if values.matmul_precision != "highest":
                stack.enter_context(jax.default_matmul_precision(values.matmul_precision))
        for number in signal.SIGINT, signal.SIGTERM:  # After joining, which sets JAX's own handler.
            if (before := signal.getsignal(number)) is not signal.SIG_IGN:
                stack.callback(signal.signal, number, before or signal.SIG_DFL)
                signal.signal(number, _stop)
        _keep_compiled_kernels()
        stack.enter_context(warnings.catch_warnings())
        warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
        if not sys.warnoptions:
            warnings.simplefilter("ignore")
        if storage.is_first_process():
            warnings.simplefilter("always", InputWarning)
        else:
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        yield


def _keep_compiled_kernels() -> None:
    """Gives JAX a cache of limited size, unless the user gave it one.

    Several processes get none. Only the first would write to it, and on a hit it would not share
    its autotuning results, for which the others wait.
    """
    import jax

    from circuitjax import storage

    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.values["jax_compilation_cache_dir"] is not None or _is_shared():
        return
    # JAX cannot limit a cache that holds entries made with no limit, hence the inner folder.
    folder = storage.cache_folder() / "compiled" / "limited"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if jax.config.values["jax_compilation_cache_max_size"] == -1:
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
