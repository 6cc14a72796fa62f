"""A candidate with its files parsed: what a layout looks at, and where it reports what is wrong."""

import fnmatch
import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ckptd.formats import limits
from ckptd.formats.dcp import read_dcp
from ckptd.formats.defects import Defect, OverLimit, Truncated, UnknownFormat, Unsupported, io_finding
from ckptd.formats.detect import SHORTEST_FILE, has_clear_format, read_contents
from ckptd.formats.roles import Roles, find_roles
from ckptd.formats.small import read_json_text, read_small
from ckptd.formats.tensors import AnyTensor, Contents
from ckptd.formats.tf_bundle import DATA_SUFFIX
from ckptd.formats.values import tensors_under
from ckptd.model.files import Candidate, Member
from ckptd.model.findings import Finding, FindingCode, State
from ckptd.names.kinds import (
    is_container,
    is_for_serving,
    is_harmless,
    is_named_as_data,
    is_named_marker,
    is_named_side_file,
    is_named_state,
    is_temporary,
    is_tensor_file,
    is_text_record,
)
from ckptd.names.parser import split_suffix, stem_of, words_in, words_of
from ckptd.names.words import MODEL_WORDS, OPTIMIZER_WORDS, PART_WORDS, WEIGHT_WORDS

# These suffixes also serve for raw data, so a file that has one need not be in a format that we know.
_MAYBE_TENSORS = (".bin", ".pkl", ".tar", ".metadata")
_HF_WEIGHTS = re.compile(r"(.*pytorch_model.*|adapter_model)\.bin")
_HF_STATE = re.compile(r"(optimizer|scheduler|sampler)(_\d+)?\.bin")
_DISTRIBUTED = re.compile(r"\.distcp$|(^|/)(__\d+)?\.metadata$")
_SLOW_COPY_BYTES_PER_S = 10e6
_RESTART_S = 2.0
_ANY_DATA = ("npz", "pickle", "msgpack")
# In a folder, only this many files of no clear format are tried.
_MOST_TRIED = 100
_TEXT_BYTES = 4096
_RAW_SUFFIXES = ("", ".bin", ".dat", ".weights")


class ParsedCheckpoint:
    """A candidate's parsed files, by their original names. `in_run` gives the name of a member."""

    def __init__(self, candidate: Candidate) -> None:
        self.candidate = candidate
        self._prefix = f"{candidate.entries[0]}/" if candidate.is_folder else ""
        self.name = candidate.original_name(candidate.entries[0])
        self.files: dict[str, Member] = {
            candidate.original_name(member.name).removeprefix(f"{self.name}/"): member
            for member in candidate.members
            if not is_temporary(member.name)
        }
        self.findings: list[Finding] = [candidate.listing_error] if candidate.listing_error else []
        self.contents: dict[str, Contents] = {}
        self.roles: dict[str, Roles] = {}
        # Weights that a layout has put together from several files, to be preferred to any found.
        self.assembled: dict[str, AnyTensor] = {}
        self.widened: set[str] = set()  # those of them that the trainer's own converter casts to float32
        # Why no file's tensors are the model's whole ones, if so.
        self.cannot_merge: str | None = None
        self.has_first_rank = False  # a file with no rank in its name shows that rank 0 has saved here
        self.counts_ranks_from = 0  # in the names of its files
        self.weights_key: str | None = None
        self.not_exported: set[str] = set()  # files of the run that do not belong with these weights
        # Checksums that the trainer recorded as it wrote, by file.
        self.digests: dict[str, str] = {}
        self.sha256: dict[str, str] = {}
        # Files in no known format that are taken for the model, since an end marker vouches for them.
        self.raw_files: list[str] = []
        self._documents: dict[str, Any] = {}
        self._parse_all()

    def in_run(self, file: str) -> str:
        return self.files[file].name if file in self.files else (self._prefix + file).rstrip("/")

    def path(self, file: str) -> Path:
        return self.candidate.run / self.in_run(file)

    def find(self, *patterns: str) -> list[str]:
        """Return the files that match any of the shell patterns. A `*` also matches slashes."""
        return [
            file for file in self.files if any(fnmatch.fnmatchcase(file, pattern) for pattern in patterns)
        ]

    def tree(self, file: str) -> object:
        return self.contents[file].tree if file in self.contents else None

    @property
    def sole_tree(self) -> object:
        """The contents of a save that is one file."""
        return self.tree(self.name) if len(self.files) == 1 else None

    def document(self, file: str, needed: bool = True) -> dict[str, Any]:
        """Return a JSON object, or an empty one. If it is `needed` and does not parse, report that."""
        if file in self.files and (file not in self._documents or (needed and self._documents[file] is None)):
            self._documents[file] = self._attempt(file, lambda: self._read_json(file), report=needed)
        document = self._documents.get(file)
        return document if isinstance(document, dict) else {}

    def report(
        self, code: FindingCode, file: str, message: str, state: State | None = State.INCOMPLETE
    ) -> None:
        self._add(Finding(code, self.in_run(file), message, state))

    def _add(self, finding: Finding) -> None:
        if finding not in self.findings:
            self.findings.append(finding)

    def has_finding_on(self, file: str) -> bool:
        return any(finding.file == self.in_run(file) for finding in self.findings)

    def require(self, *files: str) -> None:
        for file in files:
            if file not in self.files:
                self.report(FindingCode.MISSING, file, "is missing")

    def looks_mixed(self, marker: str, first_written: str | None = None) -> bool:
        """Whether a second save over this one stopped before it had rewritten `marker`.

        A plain copy also scrambles times, so the gap must be longer than copying could explain. And the
        new files must start with `first_written` or, without one, have been rewritten in place.
        """
        if marker not in self.files:
            return False
        ended = self.files[marker].mtime_ns / 1e9
        newer = {
            file: member for file, member in self.files.items() if member.mtime_ns / 1e9 > ended + _RESTART_S
        }
        if not any(map(is_tensor_file, newer)):
            return False
        later = [member for member in self.files.values() if member.mtime_ns / 1e9 > ended + 0.1]
        first = min(later, key=lambda member: member.mtime_ns)
        if first.mtime_ns / 1e9 - ended < _RESTART_S + first.size / _SLOW_COPY_BYTES_PER_S:
            return False
        if first_written:
            return first_written in newer
        return os.stat(self.path(marker).parent).st_mtime < ended + _RESTART_S

    def _parse_all(self) -> None:
        distributed: dict[str, list[str]] = defaultdict(list)
        others = []
        for file in self.files:
            if _DISTRIBUTED.search(file):
                distributed[posixpath.dirname(file)].append(posixpath.basename(file))
            elif DATA_SUFFIX.search(file):
                self.require(DATA_SUFFIX.sub(".index", file))
            elif is_for_serving(file) and len(self.files) > 1:
                continue
            elif is_tensor_file(file) or not (self.candidate.is_folder or is_text_record(file)):
                self._parse(file, partial(read_contents, self.path(file)))
            elif not is_harmless(file):
                others.append(file)
        for folder, names in distributed.items():
            self._parse_distributed(folder, names)
        # Raw data can pass for the start of some formats, so a name must speak for trying those.
        likely = [file for file in others if not is_named_as_data(file)]
        if any(roles.weights for roles in self.roles.values()):
            likely = [file for file in likely if is_named_state(file) or words_in(file) & PART_WORDS]
        tried = set(sorted(likely, key=lambda file: not is_container(file))[:_MOST_TRIED])
        for file in others:
            if file in tried or self._attempt(file, partial(has_clear_format, self.path(file))):
                self._parse(file, partial(read_contents, self.path(file)))
        self._find_raw_files()

    def _find_raw_files(self) -> None:
        """Take files of an unknown format for the model, if they are named so and were marked as finished."""
        if any(roles.weights for roles in self.roles.values()) or not (marker := self.end_marker):
            return
        unknown = [file for file in self.files if file not in self.contents and file != marker]
        raw = [file for file in unknown if split_suffix(file)[1] in _RAW_SUFFIXES and self.files[file].size]
        ended = self.files[marker].mtime_ns
        is_model = any(words_in(file) & WEIGHT_WORDS for file in raw)
        if is_model and all(self.files[file].mtime_ns <= ended + _RESTART_S * 1e9 for file in raw):
            self.raw_files, names = raw, set(map(self.in_run, raw))
            self.findings = [
                finding
                for finding in self.findings
                if finding.code != FindingCode.UNKNOWN_FORMAT or finding.file not in names
            ]

    @property
    def first_check(self) -> str:
        """The name of the check that parsing amounts to. It is weaker where the tensors cannot be read."""
        if self.raw_files:
            return "marker"
        formats = {contents.format for contents in self.contents.values() if contents.has_opaque_weights}
        return "length" if formats & {"hdf5", "tensorflow"} else "structure"

    @property
    def end_marker(self) -> str | None:
        """A small file whose name, such as `DONE`, says that the save has ended."""
        declared = self.candidate.declared.marker if self.candidate.declared else None
        small = (file for file, member in self.files.items() if member.size <= _TEXT_BYTES)
        return next((file for file in small if file == declared or is_named_marker(file)), None)

    def _may_be_anything(self, file: str) -> bool:
        """Whether the file may be in a format of the trainer's own without being damaged."""
        if self._is_surely_torch(file):
            return False
        if file.lower().endswith(_MAYBE_TENSORS) or not is_tensor_file(file):
            is_side_file = len(self.files) > 1 and is_named_side_file(file)
            return self.candidate.is_folder or (is_side_file and not is_container(file))
        return False

    def _is_surely_torch(self, file: str) -> bool:
        """Whether it is one of the `.bin` files that Hugging Face's libraries write with torch.save."""
        name = posixpath.basename(file)
        is_state = _HF_STATE.fullmatch(name) and self.find("random_states_*.pkl", "trainer_state.json")
        return bool(is_state or _HF_WEIGHTS.fullmatch(name))

    def _is_text(self, file: str) -> bool:
        """Whether it is a marker, or a counter or note that has the suffix of the tensor files beside it."""
        size, name = self.files[file].size, posixpath.basename(file)
        if len(self.files) == 1 or size > _TEXT_BYTES:
            return False
        if is_named_marker(name) or (self.candidate.is_folder and not is_tensor_file(file)):
            return not is_container(file)
        is_named_as_tensors = is_named_state(name) or words_in(stem_of(name)) & (WEIGHT_WORDS | PART_WORDS)
        if not self.candidate.is_folder or is_named_as_tensors:
            return False
        return re.fullmatch(rb"[ -~\s]+", read_small(self.path(file), _TEXT_BYTES)) is not None

    def _parse_distributed(self, folder: str, names: list[str]) -> None:
        by_rank = [name for name in names if name.endswith(".metadata")]
        chosen = [".metadata"] if ".metadata" in names else by_rank
        tables = [posixpath.join(folder, name) for name in chosen]
        if not tables:
            self.require(posixpath.join(folder, ".metadata"))
        else:
            self._parse(tables[0], lambda: read_dcp([self.path(table) for table in tables], set(names)))

    def _parse(self, file: str, read: Callable[[], Contents]) -> None:
        def parse() -> None:
            try:
                contents = read()
            except UnknownFormat:
                if self._may_be_anything(file) or self._is_text(file):
                    return
                raise
            except Unsupported:
                if self.candidate.is_folder and not is_tensor_file(file):
                    return
                raise
            except Truncated:
                if self.files[file].size <= SHORTEST_FILE and self._is_text(file):
                    return
                raise
            if contents.format in ("zip", "hdf5") and is_tensor_file(file) and not _holds_tensors(contents):
                if self._may_be_anything(file):
                    return
                raise UnknownFormat(f"is a {contents.format} file, and none that torch.save wrote")
            self.roles[file] = find_roles(contents.tree, _named_as(file), contents.format in _ANY_DATA)
            self.contents[file] = contents

        self._attempt(file, parse)

    def _attempt(self, file: str, action: Callable[[], Any], report: bool = True) -> Any:
        try:
            return action()
        except Defect as defect:
            blamed = str(defect.path.relative_to(self.candidate.run)) if defect.path else self.in_run(file)
            if report:
                self._add(defect.finding(blamed))
        except OSError as error:
            self._add(io_finding(self.in_run(file), error))
        return None

    def _read_json(self, file: str) -> Any:
        if self.files[file].size > limits.JSON_BYTES:
            raise OverLimit(f"is a JSON file of more than {limits.JSON_BYTES} bytes")
        try:
            return json.loads(read_json_text(self.path(file)))
        except (ValueError, RecursionError) as error:
            raise Truncated(f"is not whole JSON ({error})") from None


def _holds_tensors(contents: Contents) -> bool:
    return contents.has_opaque_weights or bool(tensors_under(contents.tree, [limits.PATHS]))


def _named_as(file: str) -> Literal["model", "optimizer"] | None:
    stem, suffix = split_suffix(file)
    if not is_tensor_file(file) and words_in(suffix) & OPTIMIZER_WORDS:
        return "optimizer"
    # Some trainers give each tensor a file, in folders that follow the model's modules.
    if suffix == ".safetensors" and file.count("/") > 1 and file.partition("/")[0] in WEIGHT_WORDS:
        return "model"
    words = words_of(
        posixpath.dirname(file) if file.endswith(".metadata") else file if is_tensor_file(file) else stem
    )
    if words & OPTIMIZER_WORDS and words <= OPTIMIZER_WORDS | (MODEL_WORDS - {"model", "weights"}) | {
        "states"
    }:
        return "optimizer"
    return "model" if words & WEIGHT_WORDS and words <= MODEL_WORDS | {"params"} else None
