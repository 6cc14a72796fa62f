"""The manual against the product."""

import inspect
import os
import re
import shlex
import textwrap

import pytest
import yaml
from support.driving import cli, spawn
from support.processes import ROOT
from support.transcripts import PAGES, with_real_output, with_transcripts, words_of

import ckptd
import ckptd.torch
from ckptd.cli.main import ckptd as command_line
from ckptd.config.loading import load_settings, setting_names
from ckptd.layouts.layout import layouts
from ckptd.model.findings import DAMAGED, State
from ckptd.model.problems import ProblemCode

pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text(name):
    return (ROOT / "docs" / name).read_text()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def rows(name, before="\0"):
    cells = (
        [cell.strip() for cell in line.strip("|").split("|")]
        for line in text(name).partition(before)[0].splitlines()
        if line.startswith("| `")
    )
    return {row[0]: row for row in cells}


def test_every_setting_is_in_the_reference():
    listed = {name.strip("`") for name in rows("configuration.md")}
    listed |= {f"mirror.{name}" for name in listed if name.startswith("keep.")}
    assert listed - {"mirror.keep.*"} == set(setting_names())


def test_every_command_is_listed_with_exactly_its_flags():
    page = text("commands.md")
    policy, daemon = (re.search(rf"- {kind} flags: (.*)", page)[1] for kind in ("Policy", "Daemon"))
    listed = {
        key.strip("`").split()[0]: row[2]
        for key, row in rows("commands.md", "## JSON").items()
        if len(row) == 3
    }
    assert listed.keys() == command_line.commands.keys()
    for name, command in command_line.commands.items():
        flags = listed[name].replace("daemon flags", daemon).replace("policy flags", policy)
        assert set(re.findall(r"--[a-z-]+", flags)) == {
            opt for parameter in command.params for opt in parameter.opts if opt[:2] == "--"
        }


def test_every_layout_is_in_the_table_and_says_how_it_was_tested():
    table = rows("trainers.md")
    for layout in layouts():
        (row,) = (row for key, row in table.items() if f"`{layout.name}`" in key)
        assert row[-1].startswith("Real" if layout.tested else "Built")


def test_the_python_calls_are_given_as_they_are():
    calls = [
        getattr(module, name) for module in (ckptd, ckptd.torch) for name in module.__all__ if name.islower()
    ]
    for call in calls:
        bare = [
            parameter.replace(annotation=parameter.empty)
            for parameter in inspect.signature(call).parameters.values()
        ]
        assert f"`{call.__name__}{inspect.Signature(bare)}`" in text("python.md")


@pages
def test_commands_parse_and_configs_load(page, tmp_path):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines())
    for words in (shlex.split(line, comments=True) for line in lines if re.match(r"\S*ckptd ", line)):
        command_line.commands[words[1]].make_context(words[1], words[2:])
    for block in blocks(page, "yaml"):
        (tmp_path / "config.yaml").write_text(block)
        assert load_settings(tmp_path / "config.yaml").model_fields_set >= yaml.safe_load(block).keys()


@pages
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            heading.lower().replace(" ", "-").replace(".", "") for heading in headings
        ], anchor


def test_the_resuming_pages_code_is_that_of_the_examples():
    examples = [path.read_text() for path in (ROOT / "examples").glob("*.py")]
    for block in blocks(ROOT / "docs/resuming.md", "python"):
        assert any(
            textwrap.indent(block, " " * depth) in example for example in examples for depth in (0, 4, 8)
        )


def test_every_problem_code_is_explained():
    explained = re.findall(r"^\| `([a-z-]+)` \| .+ \| .+ \|$", text("troubleshooting.md"), re.MULTILINE)
    assert sorted(explained) == sorted([*ProblemCode, *DAMAGED, State.UNREADABLE])


@pytest.mark.parametrize("name", [None, *command_line.commands])
def test_each_help_has_an_example_that_parses_and_fits_80_columns(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    shown = cli(*filter(None, [name]), "--help").out
    examples = [shlex.split(line) for line in re.findall(r"^ {4}ckptd (.*)", shown, re.MULTILINE)]
    assert examples and max(map(len, shown.splitlines())) <= 80
    for first, *rest in examples:
        assert name in (None, first)
        command_line.commands[first].make_context(first, rest)


@pytest.mark.parametrize(
    "typed, answer", [("ret", "plain,retire"), ("ls do", "file,do"), ("ls --mirror x", "file,x")]
)
def test_the_shell_completes_commands_and_paths(typed, answer):
    asked = {"_CKPTD_COMPLETE": "bash_complete", "COMP_WORDS": f"ckptd {typed}"}
    assert spawn(env=os.environ | asked | {"COMP_CWORD": str(len(typed.split()))}).out == f"{answer}\n"


@pytest.mark.integration
@pytest.mark.parametrize("page", with_transcripts(), ids=lambda page: page.name)
def test_the_shown_output_is_what_the_commands_print(page):
    real = with_real_output(page)
    assert words_of(page.read_text()) == words_of(real), f"run `make transcripts`, and read this:\n{real}"


@pytest.mark.integration
def test_an_exported_adapter_merges_as_the_guide_shows(tmp_path, monkeypatch):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

    monkeypatch.chdir(tmp_path)
    GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2)).save_pretrained("base")
    lora = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, fan_in_fan_out=True)
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), lora).eval()
    tuned.save_pretrained("run/step_10")
    assert cli("export", "run", "-o", "release").code == 0
    (code,) = blocks(ROOT / "docs/guides/shipping-a-model.md", "python")
    exec(code, {})
    tokens = torch.arange(8)[None]
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained("merged")(tokens).logits, tuned(tokens).logits
    )
