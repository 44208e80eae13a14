"""Which field of the table holds each key of a TensorDict.

Most keys are fields of the same name. The exceptions:

- A top-level name to which a table gives a meaning of its own is stored under `_torchrl`.
- A dtype that tables lack is stored as its bits, in a field such as `action._as_complex32`.
- A table's fields are fixed, but a key may first come later, as a policy's outputs do after
  `init_random_frames`. The buffer's own table is then rebuilt with a field for it. A table with
  other writers cannot be, so it has a spare field, which holds each step's late keys as a dict.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

import apex_replay as ar
from apex_replay_adapters.torchrl._tensordicts import Key, Leaf, Steps, blank_like, to_tensor

SPARE = "_late_keys"
_RENAMED = "_torchrl"
_BITS = "_as_"
_USED_BY_BATCHES = frozenset(
    ("key", "weight", "probability", "priority", "data", "to", "apply", "pin_memory", "step_key")
)
# Windows add the first three, and would end episodes or leave out a field by the others.
_USED_BY_WINDOWS = frozenset(
    ("mask", "discount", "relabelled", "terminated", "truncated", "next_obs")
)
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_NOT_IN_NUMPY = {
    dtype
    for name, dtype in vars(torch).items()
    if name.startswith(("bfloat16", "float8_", "complex32")) and isinstance(dtype, torch.dtype)
}


class Field(NamedTuple):
    """How a table holds one key."""

    is_renamed: bool
    bits_of: Any  # the dtype whose bits it holds, or None
    is_text: bool
    blank: Leaf  # one row, for steps that lack the key


class LateKey(NamedTuple):
    """A key in the spare field. A Python value has the dtype ""."""

    key: Key
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def named(cls, name: str) -> "LateKey":
        key, dtype, shape = json.loads(name)
        return cls(tuple(key), dtype, tuple(shape))

    @property
    def name(self) -> str:
        return json.dumps(self, separators=(",", ":"))


class Layout:
    """The fields of a table, by the dotted names of their keys. It never changes."""

    def __init__(self, fields: dict[str, Field], has_spare: bool) -> None:
        self.fields, self.has_spare = fields, has_spare

    @classmethod
    def of_table(cls, described: Mapping[str, tuple[Any, Any]]) -> "Layout":
        """From `TableInfo.fields`."""
        fields = {}
        for stored, (dtype, shape) in described.items():
            if stored == SPARE:
                continue
            name, bits_of = stored.removeprefix(f"{_RENAMED}."), None
            is_renamed = name != stored
            if f".{_BITS}" in name:
                name, suffix = name.rsplit(f".{_BITS}", 1)
                bits_of = dtype_named(suffix)
            blank: Leaf = np.full(1, None)
            if dtype.kind not in "OSU" and None not in shape:
                blank = to_tensor(np.zeros((1, *shape), dtype))
                blank = blank.view(bits_of or blank.dtype)
            fields[name] = Field(is_renamed, bits_of, dtype.kind == "U", blank)
        return cls(fields, SPARE in described)

    @classmethod
    def for_steps(cls, steps: Steps, has_spare: bool, has_slices: bool) -> "Layout":
        """For a table that has no fields yet."""
        taken = _USED_BY_BATCHES | _USED_BY_WINDOWS if has_slices else _USED_BY_BATCHES
        fields = {}
        for key, leaf in steps.leaves.items():
            name = ".".join(key)
            if key[0] in (SPARE, _RENAMED) or f".{_BITS}" in name or name in fields:
                raise ar.InvalidInput(f"the buffer uses the name {name!r} itself; rename {key}")
            is_bits = isinstance(leaf, torch.Tensor) and leaf.dtype == torch.complex32
            blank = blank_like(leaf, (1, *leaf.shape[1:]))
            fields[name] = Field(key[0] in taken, leaf.dtype if is_bits else None, False, blank)
        return cls(fields, has_spare)

    def without_field(self, steps: Steps) -> list[Key]:
        """The keys for which the table has no field, or only one for text where they are not."""
        found = []
        for key, leaf in steps.leaves.items():
            field = self.fields.get(".".join(key))
            if field is None or (field.is_text and not all(type(each) is str for each in leaf)):
                found.append(key)
        return found

    def completed(self, steps: Steps, optional: Collection[Key]) -> Steps:
        """With blanks for the optional keys that the steps lack. Refuses the lack of any other."""
        missing = self.fields.keys() - {".".join(key) for key in steps.leaves}
        if not missing:
            return steps
        blanks = {}
        for key in optional:
            if (name := ".".join(key)) in missing:
                missing.remove(name)
                blank = self.fields[name].blank
                blanks[key] = blank_like(blank, (steps.rows, *blank.shape[1:]))
        if missing:
            raise ar.InvalidInput(
                f"these steps have no {min(missing)!r}, but every step needs the keys that the "
                "buffer's first steps had; give it a value, or exclude it from all steps"
            )
        return steps._replace(leaves=steps.leaves | blanks)

    def columns(self, steps: Steps, late_keys: dict[Key, LateKey]) -> dict[str, Any]:
        """The data to insert. It adds the keys that go into the spare field to `late_keys`."""
        columns: dict[str, Any] = {}
        late = {}
        for key, leaf in steps.leaves.items():
            field = self.fields.get(".".join(key))
            if field is None:
                late[key] = leaf
                continue
            path = (_RENAMED, *key) if field.is_renamed else key
            if isinstance(leaf, np.ndarray):
                _set(columns, path, leaf.tolist() if field.is_text else ar.Objects(leaf.tolist()))
            elif field.bits_of:
                bits = _as_bits(leaf.to(field.bits_of))
                _set(columns, (*path, _BITS + name_of(field.bits_of)), bits)
            else:
                _set(columns, path, leaf)
        if self.has_spare:
            columns[SPARE] = ar.Objects(_packed(late, steps.rows, late_keys))
        return columns


def nest_of(columns: dict[str, Any], late_keys: dict[Key, LateKey]) -> dict[str, Any]:
    """Undoes `Layout.columns`, in place. Steps get blanks for the late keys that they lack."""
    columns |= columns.pop(_RENAMED, {})
    spare = columns.pop(SPARE, None)
    _view_bits(columns)
    if spare is not None:
        rows = spare.tolist()
        for name in set().union(*filter(None, rows)):
            _note(LateKey.named(name), late_keys)
        for late in list(late_keys.values()):
            _set(columns, late.key, _unpacked(late, rows))
    return columns


def _view_bits(columns: dict[str, Any]) -> None:
    for name, column in columns.items():
        if isinstance(column, dict):
            if (first := next(iter(column), "")).startswith(_BITS):
                dtype = dtype_named(first.removeprefix(_BITS))
                columns[name] = torch.from_numpy(column[first]).view(dtype)
            else:
                _view_bits(column)


def _packed(leaves: dict[Key, Leaf], rows: int, late_keys: dict[Key, LateKey]) -> list[Any]:
    """For each step, a dict of its values by their LateKeys' names. A tensor's value is bytes."""
    if not leaves:
        return [None] * rows
    columns = {}
    for key, leaf in leaves.items():
        if isinstance(leaf, np.ndarray):
            late, values = LateKey(key, "", ()), leaf.tolist()
        else:
            late = LateKey(key, name_of(leaf.dtype), tuple(leaf.shape[1:]))
            values = [row.tobytes() for row in _as_bits(leaf).numpy(force=True)]
        _note(late, late_keys)
        columns[late.name] = values
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _unpacked(late: LateKey, rows: list[Any]) -> Leaf:
    name = late.name
    if not late.dtype:
        return np.fromiter((row.get(name) if row else None for row in rows), object, len(rows))
    found = torch.zeros((len(rows), *late.shape), dtype=dtype_named(late.dtype), device="cpu")
    memory = _as_bits(found).numpy()
    blank = memory[0].tobytes()
    joined = b"".join([row.get(name, blank) if row else blank for row in rows])
    memory[:] = np.frombuffer(joined, memory.dtype).reshape(memory.shape)
    return found


def _note(late: LateKey, late_keys: dict[Key, LateKey]) -> None:
    if (known := late_keys.setdefault(late.key, late)) != late:
        raise ar.InvalidInput(
            f"{late.key} is {late.dtype or 'a Python value'} of shape {late.shape} in some steps "
            f"and {known.dtype or 'a Python value'} of shape {known.shape} in others, but must be "
            "the same in all"
        )


def _set(nest: dict[str, Any], path: Key, value: Any) -> None:
    for name in path[:-1]:
        nest = nest.setdefault(name, {})
        if not isinstance(nest, dict):
            raise ar.InvalidInput(f"{name!r} is a tensor in some steps, but has keys in others")
    nest[path[-1]] = value


def _as_bits(tensor: Any) -> Any:
    is_foreign = tensor.dtype in _NOT_IN_NUMPY
    return tensor.view(_INTEGER_OF_SIZE[tensor.element_size()]) if is_foreign else tensor


def name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> Any:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ar.InvalidInput(f"the steps have a tensor of {name!r:.40}, which PyTorch lacks")
    return dtype
