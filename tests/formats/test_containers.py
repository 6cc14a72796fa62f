"""Containers other than torch's and safetensors.

The files in containers.tar.gz were written by Keras 3.16, TensorFlow 2.22, Flax 0.12 and h5py 3.14. The
writer of the two `open_*.h5` exited without closing them.
"""

import os
import pickle
import shutil
import subprocess
import zipfile

import numpy
import pytest
import torch
from support.driving import cli, codes, listed, resumed, tend
from support.parts import adam, net, write
from support.processes import ROOT
from support.saves import assert_same_bits, flip_bit, snapshot


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("containers")
    subprocess.run(["tar", "-xzf", ROOT / "tests/fixtures/containers.tar.gz"], cwd=folder, check=True)
    return folder


def series_of(source, run):
    """Copies a file, or a folder's files, to three steps. Returns the paths of the last."""
    run.mkdir(parents=True)
    files = sorted(source.iterdir()) if source.is_dir() else [source]
    for step in (1, 2, 3):
        paths = [shutil.copy(file, run / f"step_{step}.{file.name.partition('.')[2]}") for file in files]
    return paths


def verdict(path):
    (entry,) = cli("verify", path, "--json").json["checkpoints"]
    return entry["state"]


CHECKS = {
    "m.keras": ["structure", "crc"],
    "m.h5": ["length"],
    "m.weights.h5": ["length"],
    "tfk": ["length"],
    "state.msgpack": ["structure", "finite"],
    "jax.pkl": ["structure", "finite"],
}
WITH_A_STEP = ("state.msgpack", "jax.pkl")


@pytest.mark.parametrize("name", CHECKS)
def test_a_series_is_verified_and_pruned_and_says_which_checks_ran(run, real, name):
    last = series_of(real / name, run)
    # The three hold the same step, so only a declared layout makes them a series.
    layouts = [{"name": "copies", "pattern": f"step_{{step}}.{name.partition('.')[2]}"}] * (
        name in WITH_A_STEP
    )
    never_changed = {"suspect"} if name == "state.msgpack" else set()  # the three are copies of one file
    assert codes(tend(run, latest=1, layouts=layouts)) == never_changed
    assert sorted(snapshot(run)) == [path.name for path in last]
    (row,) = listed(run)["checkpoints"]
    assert (row["state"], row["resumable"], row["checks"]) == ("good", True, CHECKS[name])


@pytest.mark.parametrize("name", CHECKS)
def test_a_file_that_is_cut_anywhere_is_not_resumed_from(run, real, name):
    for path in series_of(real / name, run):
        whole = path.read_bytes()
        for size in (0, 5, 12, 60, len(whole) // 2, len(whole) - 1):
            path.write_bytes(whole[:size])
            assert resumed(run).startswith("step_2"), (path, size)
        path.write_bytes(whole)


@pytest.mark.parametrize("name", CHECKS)
def test_rot_shows_in_the_digest(run, real, name):
    path = series_of(real / name, run)[0]
    tend(run)
    flip_bit(path, keep_mtime=True, offset=path.stat().st_size // 2)
    assert resumed(run).startswith("step_2")


@pytest.mark.parametrize("name", ["open_earliest.h5", "open_latest.h5"])
def test_hdf5_that_its_writer_never_closed_is_incomplete(real, name):
    assert verdict(real / name) == "incomplete"


def test_tensorflow_is_given_the_stem_of_its_files(run, real):
    series_of(real / "tfk", run)
    assert resumed(run) == "step_3"


def test_tensorflows_weights_are_exported_without_its_moments(run, real):
    series_of(real / "tfk", run)
    data = bytearray((real / "tfk/ckpt-1.data-00000-of-00001").read_bytes())
    kernel, bias = torch.frombuffer(data[68:92], dtype=torch.float32).split([4, 2])
    name = "model/optimizer/_trainable_variables"
    wanted = {f"{name}/0": kernel.reshape(2, 2), f"{name}/1": bias, "save_counter": torch.tensor(1)}
    assert_same_bits(cli("export", run, "-o", run.parent / "out").path, wanted)


def test_the_save_that_tensorflows_own_pointer_names_stays(run, real):
    series_of(real / "tfk", run)
    every = "".join(f'all_model_checkpoint_paths: "step_{step}"\n' for step in (1, 2))
    write(run / "checkpoint", f'model_checkpoint_path: "step_2"\n{every}')
    tend(run, latest=1)
    assert sorted(path.name for path in run.glob("*.index")) == ["step_2.index", "step_3.index"]


def test_hdf5_without_a_model_is_left_alone(run, real):
    series_of(real / "simulation.h5", run)
    assert codes(tend(run, latest=1)) == {"unrecognised"} and len(snapshot(run)) == 3


def test_folders_of_such_files_are_saves(run, real):
    for step in (1, 2):
        write(run / f"checkpoint-{step}/state.msgpack", (real / "state.msgpack").read_bytes())
    rows = listed(run)["checkpoints"]
    assert [(row["path"], row["state"]) for row in rows] == [
        ("checkpoint-2", "good"),
        ("checkpoint-1", "good"),
    ]


def test_flax_weights_are_exported(real, tmp_path):
    expected = {
        "Dense_0.kernel": torch.arange(6.0).view(2, 3),
        "Dense_0.bias": torch.ones(3, dtype=torch.bfloat16),
    }
    assert_same_bits(cli("export", real / "state.msgpack", "-o", tmp_path).path, expected)


def test_an_export_of_what_is_only_checked_is_refused_by_name(real, tmp_path):
    refused = cli("export", real / "m.keras", "-o", tmp_path)
    assert refused.code == 2 and "can check, but cannot convert" in refused.err


def odd_arrays():
    base = numpy.random.default_rng(0).normal(size=(600, 500))
    arrays = {
        "large.weight": base.astype("f4"),
        "columns.weight": numpy.asfortranarray(base[:3, :4]),
        "big_endian.weight": base[0].astype(">f4"),
        "half.bias": base[1, :3].astype("f2"),
        "count.bias": numpy.arange(3),
        "mask.bias": base[2] > 0,
    }
    return arrays | {"tied.weight": arrays["large.weight"]}


def as_tensors(arrays):
    return {name: torch.tensor(array.astype(array.dtype.newbyteorder("="))) for name, array in arrays.items()}


def pickled_with(protocol):
    return lambda path, **arrays: path.write_bytes(pickle.dumps(arrays, protocol))


SAVERS = {
    "a.npz": numpy.savez,
    "compressed.npz": numpy.savez_compressed,
    **{f"protocol{protocol}.pkl": pickled_with(protocol) for protocol in (3, 4, 5)},
}


@pytest.mark.parametrize("name", SAVERS)
def test_numpy_arrays_are_exported_bit_for_bit_and_scanned(tmp_path, name):
    SAVERS[name](tmp_path / name, **(arrays := odd_arrays()))
    assert_same_bits(cli("export", tmp_path / name, "-o", tmp_path / "out").path, as_tensors(arrays))
    arrays["big_endian.weight"][7] = numpy.nan
    SAVERS[name](tmp_path / name, **arrays)
    assert verdict(tmp_path / name) == "nonfinite"


def test_a_plain_pickle_of_modules_is_read_and_never_executed(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    models = {name: torch.nn.Sequential(torch.nn.Linear(600, 500)) for name in ("G", "D")}
    write(tmp_path / "a.pkl", pickle.dumps(models | {"trap": Trap()}))
    assert_same_bits(cli("export", tmp_path / "a.pkl", "-o", tmp_path / "out").path, models["G"].state_dict())
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_the_crcs_of_any_zip_are_checked(tmp_path, compression):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", compression) as archive:
        archive.write(write(tmp_path / "x", net(1, width=500)), "policy.pth")
        archive.write(write(tmp_path / "x", adam(1)), "optimizer.pth")
    assert verdict(path) == "good"
    for cut in (30, 500, 3000):
        assert verdict(write(tmp_path / "cut.zip", path.read_bytes()[:-cut])) == "incomplete"
    flip_bit(path, offset=5000)
    assert verdict(path) == "corrupt"


def test_key_chooses_a_prefix_in_a_flat_dictionary(tmp_path):
    flat = {
        f"{role}.{name}": weight for role in ("online", "ema_model") for name, weight in net(1, role).items()
    }
    for content, key in ((flat, "ema_model"), ({"state": flat}, "state.ema_model"), (flat, "ema_model.")):
        path = write(tmp_path / "a.pt", content)
        assert_same_bits(cli("export", path, "--key", key, "-o", tmp_path / "out").path, net(1, "ema_model"))


def test_an_output_layer_that_was_saved_apart_is_exported_too(tmp_path):
    layer = torch.nn.Linear(3, 2).state_dict()
    done = cli("export", write(tmp_path / "a.pt", {"model": net(1), "head": layer}), "-o", tmp_path / "out")
    assert_same_bits(done.path, net(1))
    assert_same_bits(tmp_path / "out/head.safetensors", layer)
    assert "head.safetensors" in done.err
