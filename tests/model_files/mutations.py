"""Ways to damage a file: blindly, or a field at a time so that it still parses. `rng` is a `random.Random`."""

import contextlib
import copy
import math
import re
import struct

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema

INTEGERS = (0, 1, -1, 2, -2, 3, 5, 7, 16, 33, 255, 1000, 2**16, 2**20, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63))
FLOATS = (0.0, -0.0, 1.0, -1.0, 0.5, 1e-30, 1e6, 3e38, -3e38, math.inf, -math.inf, math.nan)
OPERATORS = sorted({each.name for each in onnx.defs.get_all_schemas()})


def damaged_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        at, length, configuration = rng.randrange(len(data)), rng.choice((1, 2, 4, 16)), rng.random()
        if configuration < 0.8:
            data[at] = rng.choice((0, 1, 2, 127, 128, 255, data[at] ^ 1 << rng.randrange(8), rng.randrange(256)))
        elif configuration < 0.9:
            source = rng.randrange(len(data))
            data[at : at + length] = data[source : source + length]
        elif configuration < 0.95:
            data[at:at] = rng.randbytes(length)
        else:
            del data[at + 1 : rng.choice((at + 1 + length, None))]
    return bytes(data)


def _number(old, rng):
    if isinstance(old, float):
        return rng.choice(FLOATS)
    return rng.choice((old + 1, old - 1, -old, 2 * old, rng.randrange(25), rng.choice(INTEGERS), rng.choice(INTEGERS)))


def _reshuffle(items, rng):
    """Drops, repeats or swaps items of a list or of a repeated field."""
    at, other = rng.randrange(len(items)), copy.deepcopy(rng.choice(items))
    configuration = rng.randrange(4)
    if configuration == 0:
        del items[at:]
    if configuration in (1, 2):
        del items[at]
    if configuration in (2, 3):
        items.insert(at, other)


def _damaged_numbers(array, rng):
    array = array.copy()
    with np.errstate(all="ignore"):
        new = np.array(rng.choice(FLOATS if array.dtype.kind == "f" else INTEGERS)).astype(array.dtype)
    array[rng.choice((rng.randrange(len(array)), slice(None)))] = new
    return array


def _proto_fields(message):
    for field, value in message.ListFields():
        if field.name not in ("doc_string", "producer_name", "ir_version"):
            yield message, field, value
        if field.message_type:
            for each in value if field.is_repeated else [value]:
                yield from _proto_fields(each)


def damaged_onnx(data, rng):
    model = onnx.ModelProto.FromString(data)
    for _ in range(rng.choice((1, 1, 2, 3))):
        fields = list(_proto_fields(model))
        words = [
            word for _, field, value in fields if field.type == field.TYPE_STRING for word in _listed(field, value)
        ]
        # Most fields only declare inputs and outputs. The faults lie in what nodes are given.
        weights = [6 if isinstance(each[0], onnx.AttributeProto | onnx.TensorProto) else 1 for each in fields]
        if fields:
            with contextlib.suppress(ValueError):  # The number is too large for its field.
                _damage_proto_field(*rng.choices(fields, weights)[0], ["", *words], rng)
    return model.SerializeToString()


def _listed(field, value):
    return value if field.is_repeated else [value]


def _damage_proto_field(message, field, value, words, rng):
    def changed(old):
        if isinstance(old, str):
            return rng.choice(OPERATORS if field.name == "op_type" else words)
        return damaged_bytes(old or b" ", rng) if isinstance(old, bytes) else _number(old, rng)

    if field.name == "raw_data" and message.data_type in (1, 6, 7, 11) and value and len(value) % 4 == 0:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(message.data_type)
        message.raw_data = _damaged_numbers(np.frombuffer(value, dtype), rng).tobytes()
    elif field.is_repeated and (field.message_type or rng.random() < 0.3):
        _reshuffle(value, rng)
    elif field.is_repeated:
        at = rng.randrange(len(value))
        value[at] = changed(value[at])
    elif field.message_type or rng.random() < 0.1:
        message.ClearField(field.name)
    else:
        setattr(message, field.name, changed(value))


def _table_fields(table):
    for name, value in vars(table).items():
        if value is not None:
            yield table, name, value
        for each in value if isinstance(value, list) else [value]:
            if hasattr(each, "Pack"):
                yield from _table_fields(each)


def damaged_tflite(data, rng):
    """A change that the format cannot store, such as a number too large for its field, is drawn again."""
    while True:
        model = schema.ModelT.InitFromPackedBuf(data, 0)
        for _ in range(rng.choice((1, 1, 2, 3))):
            fields = list(_table_fields(model))
            weights = [5 if name in _TELLING or "Options" in type(table).__name__ else 1 for table, name, _ in fields]
            _damage_table_field(*rng.choices(fields, weights)[0], rng)
        builder = flatbuffers.Builder()
        with contextlib.suppress(TypeError, OverflowError, struct.error):
            builder.Finish(model.Pack(builder), b"TFL3")
            return bytes(builder.Output())


_TELLING = ("data", "shape", "inputs", "type", "scale", "zeroPoint", "builtinCode", "customOptions")


def _damage_table_field(table, name, value, rng):
    if isinstance(value, bool):
        value = not value
    elif isinstance(value, int | float):
        value = rng.randrange(210) if name == "builtinCode" else _number(value, rng)
    elif not isinstance(value, list | np.ndarray) or not len(value):
        value = None
    elif name == "data" and len(value) % 4 == 0:
        value = _damaged_numbers(np.frombuffer(bytes(value), rng.choice("iif")), rng).view(np.uint8)
    else:
        value = value.tolist() if isinstance(value, np.ndarray) else value
        at = rng.randrange(len(value))
        if isinstance(value[at], int | float) and rng.random() < 0.7:
            value[at] = _number(value[at], rng)
        else:
            _reshuffle(value, rng)
    setattr(table, name, value)


def damaged_rows(data, rng):
    """Of a tuning file. Most changes go to the numbers in its schedules."""
    rows = [line.split(";") for line in data.decode().splitlines()]
    for _ in range(rng.choice((1, 2, 4))):
        row, configuration = rng.choice(rows), rng.random()
        at = 4 if configuration < 0.6 and len(row) > 4 else rng.randrange(len(row) or 1)
        if configuration > 0.9 or not row:
            _reshuffle(rng.choice((rows, row)) or rows, rng)
            rows = rows or [[""]]
        elif numbers := list(re.finditer("[0-9]+", row[at])):
            found = rng.choice(numbers)
            new = rng.choice((_number(int(found[0][:30]), rng), 1 << rng.randrange(14), "9" * 5000, "٣", "1e9", "%ff"))
            row[at] = f"{row[at][: found.start()]}{new}{row[at][found.end() :]}"
        else:
            row[at] = rng.choice(rng.choice(rows) or [""])
    return "".join(";".join(row) + rng.choice(("\n", "\r\n")) for row in rows).encode()
