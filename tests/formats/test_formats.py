"""Files as torch really writes them, against what torch loads."""

import argparse
import collections
import json
import math
import os
import pickle
import resource
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file, save_model
from support.driving import cli, spawn
from support.processes import ROOT, forked
from support.saves import assert_same_bits, flip_bit, overwrite, state_at

from ckptd.formats import arrays
from ckptd.verify import blocks

DTYPES = """float64 float32 float16 bfloat16 complex64 int64 int32 int16 int8 uint8 uint16 uint32 uint64 bool
float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"""
FLOATS = [name for name in DTYPES.split() if ("float" in name or "complex" in name) and "float4" not in name]
PUBLIC = Path(os.environ.get("PUBLIC_CHECKPOINTS", ROOT.parent / "shared" / "public-files"))
containers = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


def exported(path, *flags):
    return cli("export", path, "-o", path.parent / "out", *flags).path


def verdict(path):
    (entry,) = cli("verify", path, "--json").json["checkpoints"]
    return entry["state"], " ".join(finding["message"] for finding in entry["findings"])


@pytest.mark.parametrize("name", DTYPES.split())
def test_every_dtype_is_exported_bit_for_bit(tmp_path, name):
    dtype = getattr(torch, name)
    raw = torch.randint(0, 2 if name == "bool" else 60, (6, 16), dtype=torch.uint8)
    weights = {"a.weight": raw.view(dtype), "b.weight": raw.clone().view(dtype)[1:4]}
    torch.save(weights, tmp_path / "a.pt")
    assert_same_bits(exported(tmp_path / "a.pt"), weights)


@containers
def test_views_strides_and_ties(tmp_path, is_zip):
    base = torch.randn(4, 6, 8)
    weights = {
        "plain.weight": base,
        "tied.weight": base,
        "transposed.weight": base.permute(2, 0, 1),
        "sliced.weight": base[1:3, ::2, 3:],
        "expanded.weight": base[0, 0].expand(5, 8),
        "channels_last.weight": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "scalar.weight": base[1, 2, 3],
        "empty.weight": base[4:],
        "parameter.weight": torch.nn.Parameter(torch.randn(3)),
        "conjugate.weight": torch.randn(3, dtype=torch.complex64).conj(),
        "negative.weight": torch.randn(3, dtype=torch.complex64).conj().imag,
    }
    torch.save(weights, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    assert_same_bits(exported(tmp_path / "a.pt"), weights)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 700)), max_size=4), st.integers(0, 50))
def test_any_strided_view_survives_small_buffers(tmp_path_factory, axes, offset):
    path = tmp_path_factory.mktemp("view") / "a.pt"
    view = torch.arange(30_000.0).as_strided([size for size, _ in axes], [step for _, step in axes], offset)
    torch.save({"a.weight": view}, path)
    with pytest.MonkeyPatch.context() as patch:
        for name, size in {
            "_BLOCK_BYTES": 64,
            "_STRIDED_BLOCK_BYTES": 256,
            "_SCRATCH_BYTES": 128,
            "_CHEAP_GAP_BYTES": 16,
        }.items():
            patch.setattr(arrays, name, size)
        assert_same_bits(exported(path), {"a.weight": view})


@containers
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_whole_pickled_module_gives_its_state_dict(tmp_path, is_zip, protocol):
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.BatchNorm2d(2))
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    model.not_a_weight = torch.ones(3)
    torch.save(model, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip, pickle_protocol=protocol)
    assert_same_bits(exported(tmp_path / "a.pt"), model.state_dict())


def test_torchscript(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3))
    torch.jit.script(model).save(tmp_path / "a.pt")
    assert_same_bits(exported(tmp_path / "a.pt"), model.state_dict())


@containers
def test_storages_tagged_for_cuda(tmp_path, monkeypatch, is_zip):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    torch.save(state_at(1), tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    assert b"cuda:3" in (tmp_path / "a.pt").read_bytes()
    assert_same_bits(exported(tmp_path / "a.pt"), state_at(1)["model"])


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@containers
def test_a_callable_that_a_pickle_names_is_never_called_or_imported(tmp_path, is_zip):
    proof = tmp_path / "called"
    calls = [Calls(os.mkdir, (str(proof),)), Calls(eval, (f"open({str(proof)!r} + '/too', 'w').close()",))]
    others = {
        "calls": calls,
        "args": argparse.Namespace(lr=1),
        "rng": np.random.get_state(),
        "n": collections.Counter("a"),
    }
    torch.save(state_at(1) | others, tmp_path / "step_1.pt", _use_new_zipfile_serialization=is_zip)
    (tmp_path / "step_2.pt").write_bytes(b"\x80\x02cthis\ns\n)R.")

    def read_with_an_auditor():
        seen = []
        sys.addaudithook(lambda event, _: seen.append(event) if event.startswith("pickle.") else None)
        assert_same_bits(exported(tmp_path / "step_1.pt"), state_at(1)["model"])
        assert cli("resume", tmp_path).path.name == "step_1.pt"
        assert (seen, "this" in sys.modules) == ([], False)

    forked(read_with_an_auditor)
    assert not proof.exists()
    torch.load(tmp_path / "step_1.pt", weights_only=False)
    assert proof.exists(), "the file must be one that would have called"


def test_reading_imports_no_torch(tmp_path):
    torch.save(state_at(1), tmp_path / "step_1.pt")
    result = spawn(
        "export", tmp_path, "-o", tmp_path / "out", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = {line.split("|")[-1].strip() for line in result.err.splitlines()}
    assert result.code == 0
    assert "numpy" in imported and "torch" not in imported


@pytest.mark.parametrize("name", FLOATS)
def test_nan_is_found_in_every_float_type(tmp_path, name):
    values = torch.ones(100)
    torch.save({"a.weight": values.to(getattr(torch, name))}, tmp_path / "good.pt")
    values[77] = math.nan
    torch.save({"a.weight": values.to(getattr(torch, name))}, tmp_path / "bad.pt")
    assert verdict(tmp_path / "good.pt") == ("good", "")
    assert verdict(tmp_path / "bad.pt") == ("nonfinite", "a.weight has 1 NaN")


def test_damage_is_found_on_both_sides_of_a_block_boundary(tmp_path):
    count = blocks.BLOCK_BYTES // 4 + 1000
    weights = {"pad.bias": torch.zeros(3, dtype=torch.uint8), "a.weight": torch.full((count,), math.nan)}
    torch.save(weights, tmp_path / "nan.pt", _use_new_zipfile_serialization=False)  # unaligned
    assert verdict(tmp_path / "nan.pt") == ("nonfinite", f"a.weight has {count} NaN")
    torch.save({"a.weight": torch.ones(count)}, tmp_path / "a.pt")
    for offset in (blocks.BLOCK_BYTES - 1, blocks.BLOCK_BYTES):
        assert verdict(tmp_path / "a.pt")[0] == "good"
        flip_bit(tmp_path / "a.pt", offset=offset)
        assert verdict(tmp_path / "a.pt")[0] == "corrupt"
        flip_bit(tmp_path / "a.pt", offset=offset)


def test_what_is_nonfinite_by_design_is_no_verdict(tmp_path):
    outside = torch.tensor([1.0, math.nan, 2.0, math.nan])
    model = {
        "a.weight": outside[::2],
        "attn.mask": torch.full((4, 4), -math.inf),
        "observer.min_val": torch.tensor(math.inf),
        "norm.running_scale": torch.tensor([math.nan]),
    }
    torch.save({"model": model, "callbacks": {"best": torch.tensor(math.inf)}}, tmp_path / "a.pt")
    assert verdict(tmp_path / "a.pt")[0] == "good"


@containers
def test_a_file_cut_anywhere_is_never_good(tmp_path, is_zip):
    torch.save(state_at(1, size=16), tmp_path / "whole.pt", _use_new_zipfile_serialization=is_zip)
    whole = (tmp_path / "whole.pt").read_bytes()
    for size in [*range(0, len(whole), 97), len(whole) - 1]:
        (tmp_path / "a.pt").write_bytes(whole[:size])
        assert verdict(tmp_path / "a.pt")[0] == "incomplete", size


def rezip(source, target, keep=lambda name: True, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", method) as new:
        for name in filter(keep, old.namelist()):
            new.writestr(name, old.read(name))


def test_a_valid_zip_that_lacks_a_storage_is_incomplete(tmp_path):
    torch.save(state_at(1), tmp_path / "whole.pt")
    rezip(tmp_path / "whole.pt", tmp_path / "a.pt", lambda name: not name.endswith("data/2"))
    assert verdict(tmp_path / "a.pt") == ("incomplete", "lacks 1 of its 3 storages: the save was interrupted")


def test_a_deflated_copy_reads_the_same(tmp_path):
    torch.save(state_at(1), tmp_path / "whole.pt")
    rezip(tmp_path / "whole.pt", tmp_path / "a.pt", method=zipfile.ZIP_DEFLATED)
    assert_same_bits(exported(tmp_path / "a.pt"), state_at(1)["model"])


def test_a_file_without_checksums_is_good_and_says_so(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state_at(1), tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    (entry,) = cli("verify", tmp_path / "a.pt", "--json").json["checkpoints"]
    assert (entry["state"], entry["checks"]) == ("good", ["structure", "finite"])


def test_placeholder_storages_are_not_taken_for_weights(tmp_path):
    state = state_at(1)
    with torch.serialization.skip_data():
        torch.save(state, tmp_path / "a.pt")
    assert verdict(tmp_path / "a.pt")[0] == "unreadable"


def test_safetensors_with_a_dropped_tie_exports_both_names(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(4, 2), torch.nn.Linear(2, 4, bias=False))
    model[1].weight = model[0].weight
    save_model(model, tmp_path / "a.safetensors")
    assert_same_bits(exported(tmp_path / "a.safetensors"), model.state_dict())


@pytest.mark.parametrize(
    ("damage", "state"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 1), "incomplete"),
        (lambda path: os.truncate(path, 20), "incomplete"),
        (lambda path: os.truncate(path, path.stat().st_size + 1), "corrupt"),
        (lambda path: overwrite(path, 12, lambda _: b"\xff"), "corrupt"),
        (lambda path: overwrite(path, 0, lambda old: bytes(len(old))), "corrupt"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "unreadable"),
        (lambda path: path.write_text("some other format"), "unreadable"),
    ],
)
def test_damaged_safetensors(tmp_path, damage, state):
    save_file(state_at(1)["model"], tmp_path / "a.safetensors")
    damage(tmp_path / "a.safetensors")
    assert verdict(tmp_path / "a.safetensors")[0] == state


ENTRY = '"a.weight":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}'


@pytest.mark.parametrize(
    ("header", "state"),
    [
        (f" \n{{{ENTRY}}}", "good"),
        (f'{{"__metadata__":null,{ENTRY}}}', "good"),
        (f'{{"__metadata__":[],{ENTRY}}}', "unreadable"),
        (f"{{{ENTRY}}}".replace('"dtype"', '"x":NaN,"dtype"'), "unreadable"),
        ('{"a.weight":["F32",[2],[0,8]]}', "unreadable"),
        (f"{{{ENTRY}}}".replace("[2]", "[3]"), "corrupt"),
    ],
)
def test_a_safetensors_verdict_needs_the_library_to_agree(tmp_path, header, state):
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header.encode() + bytes(8))
    assert verdict(tmp_path / "a.safetensors")[0] == state


def test_the_format_note_is_not_taken_for_a_tie(tmp_path):
    save_file(weights := {"pt": torch.ones(2)}, tmp_path / "a.safetensors", {"format": "pt"})
    assert_same_bits(exported(tmp_path / "a.safetensors"), weights)


def _pickle_of_many_paths():
    node = [{"weight": 1}]
    for _ in range(40):
        node = [node, node]
    return pickle.dumps({"model": node}, 2)


def _header(**entry):
    text = json.dumps({"a": {"dtype": "F32", "data_offsets": [0, 4]} | entry}).encode()
    return struct.pack("<Q", len(text)) + text + bytes(4)


def _zip_with_a_vast_directory():
    size = 129 << 20
    return b"PK\3\4" + bytes(size) + struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 1, 1, size, 4, 0)


OVERSIZED = {
    "nesting": (lambda: b"\x80\x02" + b"]" * 200_000 + b"a" * 199_999 + b".", "nested more than 64"),
    "objects": (lambda: b"\x80\x02" + b"N" * 5_000_000 + b".", "more than 4000000 objects"),
    "paths": (_pickle_of_many_paths, "paths to follow"),
    "opcodes": (
        lambda: b"\x80\x02N" + b"\x94" + b"r\0\0\0\0" * 20_000_000 + b".",
        "more than 20000000 opcodes",
    ),
    "zip directory": (_zip_with_a_vast_directory, "has a zip directory of"),
    "header size": (
        lambda: struct.pack("<Q", 100_000_008) + b"{}".ljust(100_000_008),
        "the limit is 100000000",
    ),
    "string length": (lambda: b"\x80\x04\x8d" + struct.pack("<Q", 1 << 60) + b"abc", "cut short"),
    "memo index": (lambda: b"\x80\x02Nr\xff\xff\xff\x7f", "starts like a pickle"),
    "line": (lambda: b"\x80\x02I" + b"9" * 100_000 + b"\n.", "text line of more than"),
    "header length": (lambda: struct.pack("<Q", 1 << 31) + b"{}", "cut short"),
    "dimensions": (lambda: _header(shape=[1] * 100), "more than 32 dimensions"),
    "shape": (lambda: _header(shape=[1 << 62] * 8), "does not match"),
}


@pytest.mark.integration
@pytest.mark.parametrize("name", OVERSIZED)
def test_input_past_a_limit_is_refused_under_a_cap_on_memory_and_time(tmp_path, name):
    make, cause = OVERSIZED[name]
    (tmp_path / "a.pt").write_bytes(make() + b" " * 9)

    def capped():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    result = spawn("verify", tmp_path / "a.pt", preexec_fn=capped)
    assert (result.code, result.err) == (4, "")
    assert cause in result.out


def _tensors_under(value, path=""):
    if isinstance(value, dict):
        if direct := {key: item for key, item in value.items() if isinstance(item, torch.Tensor)}:
            yield path, direct
        for key, item in value.items():
            if "optim" not in str(key) and key not in ("callbacks", "loops"):
                yield from _tensors_under(item, f"{path}.{key}".lstrip("."))


@pytest.mark.parametrize(
    "path", sorted(p for p in PUBLIC.glob("*") if p.suffix != ".tsv"), ids=lambda p: p.name
)
def test_files_that_other_people_wrote(tmp_path, path):
    expected_state = "nonfinite" if "special_values" in path.name else "good"
    assert verdict(path)[0] == expected_state
    try:
        loaded = (
            load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        )
    except pickle.UnpicklingError:
        assert load_file(cli("export", path, "-o", tmp_path).path)
        return
    sets = [("", {"tensor": loaded})] if isinstance(loaded, torch.Tensor) else list(_tensors_under(loaded))
    assert sets
    for key, tensors in sets:
        flags = ["--key", key or path.name] if len(sets) > 1 else []
        assert_same_bits(cli("export", path, "-o", tmp_path, *flags).path, tensors)
