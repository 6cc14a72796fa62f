"""Gathers what a loader needs besides the weights: configs, tokenizer, model code and header entries."""

import posixpath
import re
from pathlib import Path

from msgspec import Struct

from ckptd.export.configs import config_from_arguments, with_dtype, without_secrets
from ckptd.formats import limits
from ckptd.formats.dtypes import DType
from ckptd.formats.small import read_small
from ckptd.formats.text import decode
from ckptd.formats.values import dig, mapping
from ckptd.layouts.credentials import holds_a_credential, is_credential
from ckptd.layouts.model_files import (
    MODULE_LIST,
    PIPELINE_INDEX,
    component_folders,
    is_loader_config,
    loader_files,
)
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.weights import WeightSet
from ckptd.model.files import Naming

CONFIG = "config.json"
_CONFIG_KEYS = ("model_config", "model_args", "config", "cfg", "hyper_parameters", "hparams", "args")
# These describe the very folder that they lie in. In a run's own, `params.json` holds a trial's arguments.
_OF_ONE_FOLDER = (MODULE_LIST, PIPELINE_INDEX, "params.json")
# Header entries that describe the source file's own bytes, and would be wrong in another.
_ABOUT_THE_FILE = re.compile(r"format$|ckptd\.|DCP_|sshs_\w*hash$|modelspec\.hash_")


class Companions(Struct):
    """An export's small files, by their paths in it."""

    contents: dict[str, bytes] = {}
    sources: dict[str, Path] = {}
    changed: set[str] = set()  # those that are no exact copy of their source
    withheld: list[str] = []  # the settings and files that may be secret
    config_key: str | None = None  # of the arguments in a pickle that have become the config


def companions_of(parsed: ParsedCheckpoint, weights: WeightSet, cast: DType | None) -> Companions:
    found = Companions()
    for name, path in _companion_files(parsed, weights).items():
        content = original = read_small(path, limits.JSON_BYTES)
        if is_loader_config(posixpath.basename(name)):
            try:
                content, secrets = without_secrets(content)
                found.withheld += [f"{setting} in {name}" for setting in secrets]
            except ValueError:
                if holds_a_credential(decode(content)):
                    found.withheld.append(name)
                    continue
        found.contents[name] = with_dtype(content, cast) if cast and name == CONFIG else content
        found.sources[name] = path
        if found.contents[name] != original:
            found.changed.add(name)
    if CONFIG not in found.contents:
        _add_embedded_config(parsed, weights, found)
    return found


def _companion_files(parsed: ParsedCheckpoint, weights: WeightSet) -> dict[str, Path]:
    """Return them by name. The save's own replace the run's, and those beside the weights replace both."""
    run, home = parsed.candidate.run, parsed.path(weights.file).parent
    save = run / parsed.candidate.entries[0]
    if len({parsed.path(file).parent for file in weights.files}) > 1 and weights.parts:
        home = save  # the config of one model would pass for that of all
    found: dict[str, Path] = {}
    for folder in dict.fromkeys([run, save if save.is_dir() else run, home]):
        is_of_one_model = folder == home and (folder != run or parsed.candidate.name.naming is Naming.FIXED)
        elsewhere = () if is_of_one_model else (*_OF_ONE_FOLDER, *component_folders(folder))
        found |= {
            name: folder / name for name in loader_files(folder) if name.partition("/")[0] not in elsewhere
        }
    return {name: path for name, path in found.items() if name not in parsed.not_exported}


def _add_embedded_config(parsed: ParsedCheckpoint, weights: WeightSet, found: Companions) -> None:
    """Add the config that is stored inside the checkpoint's tensor files, if there is one."""
    for file in (file for file in (weights.file, *parsed.contents) if file in parsed.contents):
        for key in (key for key in _CONFIG_KEYS if mapping(dig(parsed.tree(file), key))):
            found.contents[CONFIG], removed = config_from_arguments(dig(parsed.tree(file), key))
            found.sources[CONFIG], found.config_key = parsed.path(file), key
            found.changed.add(CONFIG)
            found.withheld += [f"{key}.{setting}" for setting in removed]
            return


def header_entries(parsed: ParsedCheckpoint, weights: WeightSet) -> tuple[dict[str, str], list[str]]:
    """Return the source's header metadata that an export takes, and the names of entries that seem secret.

    Loaders read settings there, such as a LoRA's alpha.
    """
    files = (parsed.contents[file] for file in weights.files if file in parsed.contents)
    entries = {
        name: value
        for contents in files
        for name, value in contents.metadata.items()
        # Tied names become tensors of their own.
        if not (_ABOUT_THE_FILE.match(name) or value in weights.tensors)
    }
    # A value may be JSON, with settings of its own.
    secret = [
        name for name, value in entries.items() if is_credential(name, value) or holds_a_credential(value)
    ]
    return {name: value for name, value in entries.items() if name not in secret}, secret
