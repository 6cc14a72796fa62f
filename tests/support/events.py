"""Writes TensorBoard event files by hand, with times that a test chooses. It shares no code with ckptd."""

import struct

from support.saves import save_file_at, set_mtime

START = 1_700_000_000
_TABLE = list(range(256))
for _ in range(8):
    _TABLE = [remainder >> 1 ^ (0x82F63B78 if remainder & 1 else 0) for remainder in _TABLE]


def masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def record(content):
    length = struct.pack("<Q", len(content))
    return length + masked_crc(length) + content + masked_crc(content)


def varint(number):
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def nested(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def event(time, step, content):
    return record(b"\x09" + struct.pack("<d", START + time) + (b"\x10" + varint(step)) * bool(step) + content)


def plain(tag, value):
    return nested(1, nested(1, tag.encode()) + b"\x15" + struct.pack("<f", value))


def double(tag, value):
    return nested(1, nested(1, tag.encode()) + nested(8, b"\x08\x02" + nested(6, struct.pack("<d", value))))


def image(size):
    return nested(1, nested(1, b"samples") + nested(4, nested(4, b"\x07" * size)))


def header(time=0):
    return event(time, 0, nested(3, b"brain.Event:2"))


def restart(time, step):
    return event(time, step, nested(7, b"\x08\x01"))


def scalar(tag, step, value, time=None):
    return event(step if time is None else time, step, nested(5, plain(tag, value)))


def rows(history, tag="val_loss", delay=0):
    """`history` is like "10:0.5 20:0.3". Each row is logged as many seconds in as its step, plus `delay`."""
    pairs = (word.split(":") for word in history.split())
    return b"".join(scalar(tag, int(step), float(value), int(step) + delay) for step, value in pairs)


def write_log(folder, *records, began=0):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"events.out.tfevents.{START + began}.host"
    path.write_bytes(header(began) + b"".join(records))
    return path


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def write_saves(run, *steps, delay=0, **options):
    """Each save is written half a second after the row that `rows` gives its step."""
    for step in steps:
        set_mtime(save_file_at(run, step, size=8, **options), START + step + delay + 0.5)
    return run
