"""Generates docs/schemas from the models: make schemas"""

import json
from pathlib import Path

import msgspec

from ckptd.catalog.index import Index
from ckptd.config.settings import Settings
from ckptd.model.status import Status
from ckptd.report.contents import Contents

FOLDER = Path(__file__).parents[2] / "docs/schemas"
_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def _of_a_document(model):
    schema = msgspec.json.schema(model, schema_hook={Path: {"type": "string"}}.__getitem__)
    top = schema["$defs"][model.__name__]
    top["properties"] = {"schema": {"const": 1}} | top["properties"]
    top["required"] = list(top["properties"])
    return _DIALECT | schema


def schemas():
    found = {
        "config": _DIALECT | Settings.model_json_schema(),
        "index": _of_a_document(Index),
        "report": _of_a_document(Contents),
        "status": _of_a_document(Status),
    }
    return {f"{name}.json": json.dumps(schema, indent=1) + "\n" for name, schema in found.items()}


if __name__ == "__main__":
    for name, text in schemas().items():
        (FOLDER / name).write_text(text)
