"""The files beside a model's weights that loaders and trainers read. No other file leaves its folder."""

import json
import os
import re
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath

from ckptd.formats.values import mapping, sequence, text
from ckptd.formats.window import open_to_read
from ckptd.layouts.sidecars import readable_names_in

_LARGEST_CONFIG = 16 << 20
PIPELINE_INDEX, MODULE_LIST = "model_index.json", "modules.json"

_LOADER_CONFIG = re.compile(
    r"((adapter|audio_tokenizer|feature_extractor|generation|head|hf_quant|image_processor|model|open_clip|peft"
    r"|(video_)?preprocessor|processor|quant|quantize|quantization|router|scheduler|sentence_\w+|tokenizer)_)?"
    r"config\.json|(config_sentence_transformers|model_index|modules|params)\.json"
)
_VOCABULARY = re.compile(
    r"([\w.-]*[_.-])?(tokeni[sz]er|vocab|vocabulary|spm|spiece|sentencepiece|bpe|merges)([_.\d-][\w.-]*)?"
    r"\.(json|txt|model(\.v\w+)?|vocab|bpe|codes)|[\w.-]+\.(spm|tiktoken|tokenizer)|dict(\.\w+)?\.txt"
    r"|(special_tokens_map|added_tokens|normalizer|tekken|byte_maps|emoji|word_shape|word_pronunciation)\.json|chat_template\.(jinja|json)",
    re.IGNORECASE,
)
_WEIGHTS = re.compile(
    r"[^.].*\.(safetensors|bin|pt|pth|ckpt|keras|h5|msgpack|onnx(.data)?|gguf|pdparams|nemo)(\.index\.json)?"
)
_MODEL_CODE = re.compile(r"(modeling|tokenization|(\w+_)?processing|feature_extraction)_\w+\.py")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+(\.+)([\w.]*)\s+import\s+(\([^)]*|.*)", re.MULTILINE)
_LOADER_FOLDER = re.compile(r"(\w+_)?(tokeni[sz]er|vocab|processor|feature_extractor)(_\d)?", re.IGNORECASE)
_TEMPLATE_FOLDER = "additional_chat_templates"

_OF_TRAINING = (
    r"((model|train|training|trainer|run|experiment|full|resolved|data|ds|deepspeed|lora|sft)[_-])*"
)
_TRAINER_SETTINGS = re.compile(
    rf"{_OF_TRAINING}((config|cfg|args|arguments|hparams|hyp|hyper_?parameters|opts?|options|params|meta|metadata)"
    r"\.(json|ya?ml|toml|gin)|(config|args|hparams|meta)\.(bin|pkl|pt))",
    re.IGNORECASE,
)
_ITEM = r"(token|word|char|label|class|tag|id|idx|index)s?"
# What turns raw inputs and outputs into the model's, and was worked out from the training data.
_TRAINER_TABLES = re.compile(
    rf"({_ITEM}(2|_to_){_ITEM}|stoi|itos|classes|(label|class)_(map|mapping|names|encoder|list)"
    r"|(\w+_)?(tokeni[sz]er|vocab)|(norm|normalization|dataset|data)_stat(istic)?s|mean_std|(vec_?)?normali[sz]er?)"
    r"\.(json|txt|ya?ml|pkl|pickle|joblib|pt|npy|npz)|scaler\.(pkl|joblib)",
    re.IGNORECASE,
)
_TRAINER_FOLDER = re.compile(r"configs?|assets", re.IGNORECASE)


def is_loader_config(name: str) -> bool:
    return _LOADER_CONFIG.fullmatch(name) is not None


def is_weights_name(name: str) -> bool:
    """Whether a file is named as weights are, or as the index of their shards."""
    return _WEIGHTS.fullmatch(name) is not None


def belonging_to_the_model(run: Path, files: Iterable[str]) -> set[str]:
    """Return those of a final model's files, by their paths from the run, that belong to the model."""
    visible = [file for file in files if "/." not in file]
    named = {file for file in visible if "/" not in file or is_weights_name(os.path.basename(file))}
    named |= {file for file in visible if is_named_as_a_model_file(os.path.basename(file))}
    # Only their contents, or those of a config, tell whether these do.
    doubtful = (file for file in visible if file not in named and file.endswith((".py", ".model", ".jinja")))
    homes = {str(home) for file in doubtful for home in PurePath(file).parents[:-1]}
    return named | {f"{home}/{name}" for home in homes for name in loader_files(run / home)}


def is_settings_file(name: str) -> bool:
    """Whether it is a loader's or a trainer's config, in which people may have put a credential."""
    return is_loader_config(name) or _TRAINER_SETTINGS.fullmatch(name) is not None


def is_named_as_a_model_file(name: str) -> bool:
    kinds = (_LOADER_CONFIG, _VOCABULARY, _MODEL_CODE, _TRAINER_SETTINGS, _TRAINER_TABLES)
    return any(kind.fullmatch(name) for kind in kinds)


def loader_files(folder: Path) -> list[str]:
    """Return the configs, tokenizer files and model code that a loader reads in a folder, by their paths."""
    return _loader_files_among(readable_names_in(folder), folder)


def _loader_files_among(names: list[str], folder: Path) -> list[str]:
    found = [name for name in names if _is_loader_file(folder, name)]
    for below in {*filter(_LOADER_FOLDER.fullmatch, names), *component_folders(folder)}:
        found += [
            f"{below}/{name}"
            for name in readable_names_in(folder / below)
            if _is_loader_file(folder / below, name)
        ]
    templates = (name for name in readable_names_in(folder / _TEMPLATE_FOLDER) if name.endswith(".jinja"))
    found += [f"{_TEMPLATE_FOLDER}/{name}" for name in templates]
    return sorted({*found, *_model_code(folder, found)})


def trainer_files(folder: Path, saves: Container[str]) -> list[str]:
    """Return a loader's files, and the settings and tables that a trainer reads, outside the `saves`."""
    names = readable_names_in(folder, saves)
    for_a_loader = _loader_files_among(names, folder)
    for below in [
        name for name in names if _TRAINER_FOLDER.fullmatch(name) or _LOADER_FOLDER.fullmatch(name)
    ]:
        names += [f"{below}/{name}" for name in readable_names_in(folder / below)]
    return sorted({*for_a_loader, *(name for name in names if _is_trainer_file(folder, name))})


def component_folders(folder: Path) -> list[str]:
    """Return the subfolders that a diffusers pipeline or a sentence transformer lists as its parts."""
    modules = (text(mapping(module).get("path")) for module in sequence(_json_in(folder / MODULE_LIST)))
    listed = {*map(str, mapping(_json_in(folder / PIPELINE_INDEX))), *modules}
    return (
        [name for name in readable_names_in(folder) if name in listed and (folder / name).is_dir()]
        if listed
        else []
    )


def _is_loader_file(folder: Path, name: str) -> bool:
    is_named_so = _LOADER_CONFIG.fullmatch(name) or _VOCABULARY.fullmatch(name) or _MODEL_CODE.fullmatch(name)
    return bool(is_named_so or _is_sentencepiece(folder, name)) and (folder / name).is_file()


def _is_trainer_file(folder: Path, name: str) -> bool:
    is_named_so = is_named_as_a_model_file(name.rpartition("/")[2])
    return (is_named_so or _is_sentencepiece(folder, name)) and (folder / name).is_file()


def _is_sentencepiece(folder: Path, name: str) -> bool:
    """Whether it starts as such a tokenizer does. People give those any name."""
    start = _start_of(folder / name, 256) if name.endswith(".model") else b""
    return start.startswith(b"\n") and b"<unk>" in start


def _model_code(folder: Path, files: list[str]) -> set[str]:
    """Return the modules that the configs among `files` name, and all that the model's code imports."""
    waiting = [name for name in files if name.endswith(".py")]
    for config in (name for name in files if is_loader_config(os.path.basename(name))):
        classes = _class_names(_json_in(folder / config))
        waiting += [
            os.path.join(os.path.dirname(config), f"{name.rpartition('.')[0]}.py") for name in classes
        ]
    found: set[str] = set()
    while waiting:
        module = waiting.pop()
        if module in found or not re.fullmatch(r"\w[\w/]*\.py", module) or not (folder / module).is_file():
            continue
        found.add(module)
        code = os.fsdecode(_start_of(folder / module, _LARGEST_CONFIG))
        for dots, source, names in _RELATIVE_IMPORT.findall(code):
            path = os.path.normpath(os.path.join(module, *[".."] * len(dots), *source.split(".")))
            # Any of the names may be a module, and each package on the way may have code of its own.
            modules = [path, *(f"{path}/{name}" for name in re.findall(r"\w+", names))]
            modules += [f"{package}/__init__" for package in (PurePath(path), *PurePath(path).parents[:-1])]
            waiting += [os.path.normpath(f"{name}.py") for name in modules]
    return found


def _class_names(config: object) -> Iterator[str]:
    """Yield the names, such as `modeling_x.Model`, by which a config points to code of the model's own."""
    fields = mapping(config)
    named = [*mapping(fields.get("auto_map")).values(), *sequence(fields.get("auto_map"))]
    named += [mapping(pipeline).get("impl") for pipeline in mapping(fields.get("custom_pipelines")).values()]
    named += [mapping(module).get("type") for module in sequence(config)]
    for value in named:
        yield from filter(None, map(text, sequence(value) or [value]))


def _start_of(path: Path, size: int) -> bytes:
    with suppress(OSError):
        if path.is_file():
            with open(path, "rb", opener=open_to_read) as file:
                return file.read(size)
    return b""


def _json_in(path: Path) -> object:
    try:
        return json.loads(_start_of(path, _LARGEST_CONFIG))
    except (ValueError, RecursionError):
        return None
