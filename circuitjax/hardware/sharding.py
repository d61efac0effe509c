"""The mesh of devices, and how work is laid on it.

Each row of the mesh is a replica: one copy of the weights, sharded along the row. Replicas take
different examples, masks or texts.
"""

import collections
import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from circuitjax.errors import InputError, check_integer
from circuitjax.hardware import tuning

REPLICAS, SHARDS = "replicas", "shards"

# The axis of each matrix to shard, then the one to shard if that does not divide. A layer's first
# products are split by output and its last by input, so that it needs only two sums across devices.
# Each expert is split in the same way, so the devices have equal work under any routing.
_BY_OUTPUT, _BY_INPUT = (-1, -2), (-2, -1)
_WEIGHT_AXES = {
    **{f"{name}.weight": _BY_OUTPUT for name in ("q", "k", "v", "up", "gate")},
    **dict.fromkeys(("out.weight", "down.weight", "embedding", "head", "encoder"), _BY_INPUT),
}


def count_replicas(devices: int, shards: int) -> int:
    """How many copies of the weights that many devices hold."""
    if devices % check_integer("model_shards", shards, least=1):
        raise InputError(f"model_shards is {shards}, which does not divide {devices} device(s).")
    return devices // shards


def make_mesh(shards: int = 1) -> Mesh:
    """All devices of all processes. A replica's are neighbours, so mostly those of one host."""
    shape = count_replicas(jax.device_count(), shards), shards
    return Mesh(np.reshape(jax.devices(), shape), (REPLICAS, SHARDS))  # type: ignore[arg-type]


def mesh_of(weights: Any) -> Mesh:
    """The mesh that a pytree's arrays are on."""
    sharding = jax.tree.leaves(weights)[0].sharding
    if isinstance(sharding, NamedSharding) and REPLICAS in sharding.mesh.axis_names:
        return sharding.mesh  # type: ignore[return-value]
    return Mesh(np.reshape([*sharding.device_set], (1, 1)), (REPLICAS, SHARDS))


def sharded_axis(name: str, shape: Sequence[int], shards: int) -> int | None:
    """The axis along which a weight is sharded, or None if every device has all of it."""
    return next((axis for axis in _WEIGHT_AXES.get(name, ()) if shape[axis] % shards == 0), None)


def place_weight(
    mesh: Mesh, name: str, shape: tuple[int, ...], read: Callable[[tuple[slice, ...]], np.ndarray]
) -> jax.Array:
    """A weight on the mesh. The host holds one shard at a time, from `read(its slices)`."""
    if mesh.size == 1:  # Left uncommitted, like every other array: a mix would compile twice.
        return jax.block_until_ready(jax.device_put(read((slice(None),) * len(shape))))
    sharding, shards = weight_sharding(mesh, name, shape), []
    holders = collections.defaultdict(list)
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        holders[tuple((part.start, part.stop) for part in index or ())].append(device)
    for bounds, devices in holders.items():
        shard = read(tuple(slice(*each) for each in bounds))
        shards += jax.block_until_ready([jax.device_put(shard, device) for device in devices])
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def weight_sharding(mesh: Mesh, name: str, shape: Sequence[int]) -> Sharding:
    """How a weight is laid out on the mesh."""
    spec: list[str | None] = [None] * len(shape)
    if (axis := sharded_axis(name, shape, mesh.shape[SHARDS])) is not None:
        spec[axis] = SHARDS
    return NamedSharding(mesh, PartitionSpec(*spec))


def split(mesh: Mesh, arrays: Any) -> Any:
    """Host arrays with their first axis shared out among the replicas, if it divides."""
    if mesh.size == 1:
        return jax.device_put(arrays)

    def place(x: np.ndarray) -> jax.Array:
        spec = PartitionSpec(None if len(x) % mesh.shape[REPLICAS] else REPLICAS)
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)

    return jax.tree.map(place, arrays)


def replicate(mesh: Mesh, arrays: Any) -> Any:
    """Host arrays as a whole copy on every device."""
    if mesh.size == 1:
        return jax.device_put(arrays)
    everywhere = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, everywhere, np.asarray(x).__getitem__),
        arrays,
    )


def zeros(mesh: Mesh, shape: tuple[int, ...]) -> jax.Array:
    """Zeros of this shape for each replica, as `on_each_replica` passes them."""
    where = NamedSharding(mesh, PartitionSpec(REPLICAS)) if mesh.size > 1 else None
    return jax.numpy.zeros((mesh.shape[REPLICAS] * shape[0], *shape[1:]), device=where)


def scatter(mesh: Mesh, batches: Sequence[Any]) -> Any:
    """Sends each replica one of these batches of equal shape. Spare replicas repeat the last."""
    each_replica = [*batches, *[batches[-1]] * (mesh.shape[REPLICAS] - len(batches))]
    return split(mesh, jax.tree.map(lambda *parts: np.concatenate(parts), *each_replica))


def gather(mesh: Mesh, outputs: Any) -> list[Any]:
    """The inverse of `scatter`, on the host. The outputs may have been fetched already."""
    count, joined = mesh.shape[REPLICAS], fetch(outputs)
    return [jax.tree.map(lambda x, i=i: np.split(x, count)[i], joined) for i in range(count)]


def fetch(arrays: Any) -> Any:
    """`jax.device_get`, with the parts that other processes hold. All of them must call it."""

    def get(x: Any) -> Any:
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            return multihost_utils.process_allgather(x, tiled=True)
        return jax.device_get(x)

    return jax.tree.map(get, arrays)


def max_over_replicas(x: jax.Array) -> jax.Array:
    """All-reduces, by maximum over the replicas, a value that steers a kernel's loop or branch.

    Replicas with sharded weights must all take the same path, since the compiler's exchanges
    between shards can wait for every device. With unsharded weights, `x` is returned as it is.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if REPLICAS not in mesh.manual_axes or mesh.shape[SHARDS] == 1:
        return x
    return jax.lax.pmax(x.astype(np.int32), REPLICAS).astype(x.dtype)


def on_each_replica(
    *own: str, static: Collection[str] = (), donate: Collection[str] = ()
) -> Callable[[Callable[..., Any]], Any]:
    """`jax.jit` for a kernel that each replica runs by itself. Its first argument is the weights.

    The arguments named in `own`, and all results, are the replicas' arrays joined along their first
    axis. The compiler still shards each replica's work as its weights are.
    """

    def compile_kernel(kernel: Callable[..., Any]) -> Any:
        @functools.wraps(kernel)
        def run(*arguments: Any, **options: Any) -> Any:
            mesh = jax.typeof(jax.tree.leaves(arguments[0])[0]).sharding.mesh
            if mesh.shape.get(REPLICAS, 1) == 1:
                return kernel(*arguments, **options)
            given = inspect.signature(kernel).bind(*arguments, **options).arguments
            fixed = {name: given.pop(name) for name in static if name in given}
            return jax.shard_map(
                lambda arrays: kernel(**arrays, **fixed),
                mesh=mesh,
                in_specs=(
                    {n: PartitionSpec(REPLICAS) if n in own else PartitionSpec() for n in given},
                ),
                out_specs=PartitionSpec(REPLICAS),
                axis_names={REPLICAS} if mesh.shape[SHARDS] > 1 else {REPLICAS, SHARDS},
                check_vma=False,
            )(given)

        return tuning.jit(run, static_argnames=tuple(static), donate_argnames=tuple(donate))

    return compile_kernel
