"""Settings and score logs, as people really type and save them."""

import codecs

import pytest
from support.driving import cli, codes, index_of, tend
from support.processes import ROOT
from support.saves import save_file_at, steps_in, write_run

from ckptd.config.loading import load_settings
from ckptd.errors import UsageError
from ckptd.units import parse_duration, parse_size

CLEAN = (
    'watch:\n  - path: /data/runs\nkeep:\n  latest: 3\n  metric: "eval_loss:min"\ndisk: {min_free: 10GB}\n'
)


def load(tmp_path, content, **environment):
    (tmp_path / "config.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_settings(tmp_path / "config.yaml", environment=environment)


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n"),
        "# my config\n---\n" + CLEAN,
        CLEAN.replace("keep", "Keep")
        .replace("latest", "LATEST")
        .replace("min_free", "min-free")
        .replace(":min", ":MIN"),
        CLEAN.replace("10GB", "10 gb").replace("3", '"3"'),
        CLEAN.replace('"eval_loss:min"', "{eval_loss: min}"),
        "watch: /data/runs/\nkeep.latest: 3\nkeep.metric: [eval_loss:min]\ndisk.min_free: 10000MB\n",
    ],
)
def test_other_spellings_of_a_config_give_the_same_settings(tmp_path, content):
    assert load(tmp_path, content) == load(tmp_path, CLEAN)


ALIAS_BOMB = "keep: {metric: [&a0 [x], %s]}" % ", ".join(f"&a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12))  # noqa: UP031


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("keep: {lastest: 3}", "keep.lastest: no such setting; did you mean keep.latest?"),
        ("min_free: 1GB", "did you mean disk.min_free?"),
        ("watch: [{path: /a, rescan: 1s}]", "belongs at the top of the file"),
        ("disk: {min_free: 100}", "'100' is ambiguous without a unit"),
        ("disk: {min_free: 110%}", "not a percentage"),
        ("disk: {budget: '1,5 GB'}", "is not a size"),
        ("keep: {latest: 0}", "keep.latest: input should be greater than or equal to 1"),
        ("keep: {latest: yes}", "is not a count"),
        ("keep: {metric: loss}", "write loss:min or loss:max"),
        ("keep: 3", "must be a section"),
        ("keep:\n  latest: 1\nkeep:\n  best: 1", "line 3: keep is given twice"),
        ("keep:\n\tlatest: 1", "indent with spaces"),
        ("My settings\nkeep: {latest: 1}", "line 2"),
        ("rescan: 1:30", "is not a duration"),
        ("hooks: [{when: good, run: echo hi}]", "must be a list of words"),
        ("hooks: [{on: good, run: [a]}]", "the keys here are when, run, timeout"),
        ("layouts: [{name: a, pattern: snap}]", "with {step} or {epoch}"),
        ("watch: /a\narchive: {to: /a/b}", "would itself be pruned"),
        ("archive: {to: 's3://bucket/weights'}", "only mirror.to takes a URL"),
        ("watch: gs://bucket/runs", "only mirror.to takes a URL"),
        ("watch:\n- path:\u00a0/a", "put an ordinary space"),
        ("listen: http", "is not a port"),
        (b"watch: /donn\xe9es", "save it as UTF-8"),
        ("#" * (2 << 20), "larger than"),
        ("[" * 100_000, "nested too deeply"),
        (ALIAS_BOMB, "more than 200000 values"),
        ("keep: &a {metric: [*a]}", "more than 200000 values"),
        ('watch: "/a\\0b"', "line 1: holds a NUL"),
        ("watch: /a\n---\nkeep: {latest: 1}", "expected a single document"),
        (f"disk: {{budget: {'9' * 400}GB}}", "limit of 100 characters"),
        ("settle: 999999999d", "limit of 1000 years"),
        ("disk: {min_free: ²%}", "not a percentage"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_wrong_config_names_its_cause(tmp_path, content, message):
    with pytest.raises(UsageError) as caught:
        load(tmp_path, content)
    assert message in str(caught.value)


def test_flags_beat_variables_which_beat_the_file_and_entries_override(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    (tmp_path / "c.yaml").write_text(
        CLEAN.replace("/data/runs", "/a\n  - {path: ~/b, keep: {best: 7}, disk: {min_free: }}")
    )
    variables = {"CKPTD_KEEP_LATEST": "4", "CKPTD_KEEP_BEST": "5", "CKPTD_PORT": "tcp://set-by-kubernetes"}
    first, second = load_settings(tmp_path / "c.yaml", {"keep.best": "6"}, (), variables).watch
    assert (first.keep.latest, first.keep.best, second.keep.latest, second.keep.best) == (4, 6, 4, 7)
    assert (str(second.path), first.disk.has_threshold, second.disk.has_threshold) == (
        "/home/someone/b",
        True,
        False,
    )


def test_a_sidecar_needs_no_file():
    variables = {
        "CKPTD_WATCH": "/a:/b",
        "CKPTD_METRIC": "acc:max",
        "CKPTD_HOOKS": '[{"when": "best", "run": ["a", "1"]}]',
    }
    settings = load_settings(environment=variables)
    assert [(str(watch.path), watch.hooks[0].run) for watch in settings.watch] == [
        ("/a", ("a", "1")),
        ("/b", ("a", "1")),
    ]
    with pytest.raises(UsageError, match="did you mean CKPTD_KEEP_LATEST"):
        load_settings(environment={"CKPTD_KEEP_LATETS": "1"})


def test_a_wrong_flag_exits_2_before_anything_is_touched(run):
    result = cli("run", write_run(run, "1 2"), "--once", "--keep-latest", "1", "--min-free", "100")
    assert (result.code, steps_in(run)) == (2, [1, 2]) and "disk.min_free: '100' is ambiguous" in result.err


def test_the_example_config_loads_with_every_commented_key_turned_on(tmp_path):
    lines = (ROOT / "config.example.yaml").read_text().splitlines()[3:]
    text = "\n".join(
        line.replace("# ", "", 1) if line.lstrip().startswith("#") and ":" in line else line for line in lines
    )
    settings = load(tmp_path, text)
    assert settings.hooks and settings.guard and settings.keep.every == 86400 and len(settings.watch) == 2


def test_entries_may_share_settings_through_anchors(tmp_path):
    settings = load(tmp_path, "watch:\n- &first {path: /a, keep: {latest: 2}}\n- {<<: *first, path: /b}")
    assert [(str(entry.path), entry.keep.latest) for entry in settings.watch] == [("/a", 2), ("/b", 2)]


def test_the_home_of_an_unknown_user_is_just_a_path_that_is_not_there(run):
    path = "~nobody-at-all/file"
    write_run(run, "1")
    assert cli("ls", run, "--config", path).code == 2
    assert cli("status", "--status-file", path).code == 75
    assert "scores-unreadable" in cli("ls", run, "--set", f"scores={path}").out


def test_sizes_and_durations():
    sizes = {
        "10GB": 10**10,
        "10 GiB": 10 << 30,
        "10g": 10 << 30,
        "10Gi": 10 << 30,
        "1.5 tb": 15 * 10**11,
        "0": 0,
        "7 B": 7,
    }
    assert {text: parse_size(text) for text in sizes} == sizes
    durations = {"90": 90, "1h30m": 5400, "2 Days": 172800, "500ms": 0.5, "1 min 5 s": 65, "1w": 604800}
    assert {text: parse_duration(text) for text in durations} == durations


LOG = "step,val_loss,note\n1,0.5,run 7\n2,0.125,\n3,0.25,b\n"
LINES = """{"step": 1, "val_loss": 0.5}
{"step": 2, "val_loss": 0.125}
{"step": 3, "metrics": {"val_loss": 0.25}}
"""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", LOG),
        ("a.csv", "\ufeff" + LOG.replace("\n", "\r\n")),
        ("A.CSV", LOG.upper()),
        ("a.csv", "\n" + LOG.replace("\n", "\n\n,,\n")),
        ("a.csv", LOG.replace(",", ";")),
        ("a.csv", LOG.replace(",", "\t")),
        ("a.csv", LOG.replace(",", ", ")),
        ("a.csv", "Results of my run\n\n" + LOG),
        ("a.csv", LOG.replace("\n2,", "\n2,0.125,\n2.0,")),
        ("a.csv", LOG.rstrip()),
        ("a.csv", LOG + "4,0."),
        ("a.csv", LOG + "4,1.5e-"),
        pytest.param("a.csv", (LOG + "4,0.1").rjust(4096), id="cut at a block"),
        ("a.csv", LOG.encode("utf-16")),
        ("a.csv", LOG.replace("\n", "\r")),
        ("a.jsonl", LINES),
        ("a.jsonl", LINES.encode("utf-16-be")),
        ("a.jsonl", LINES.replace("\n", "\r")),
        ("a.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n") + '{"step": 4, "val_'),
    ],
)
def test_other_spellings_of_a_score_log_give_the_same_scores(run, name, content):
    (write_run(run, "1 2 3 4") / name).write_bytes(content.encode() if isinstance(content, str) else content)
    assert codes(tend(run, scores=name, metric="val_loss:min")) == set()
    assert [list(entry["metrics"].values()) for entry in index_of(run)["checkpoints"]] == [
        [],
        [0.25],
        [0.125],
        [0.5],
    ]
    assert cli("resume", run, "--best").path.name == "step_2.pt"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"step;val_loss\n1;0,5\n", "line 2: val_loss is '0,5', which could be a decimal or thousands"),
        (b"step,val_loss\n1,0,5\n", "line 2 has more cells than the header"),
        (b"step,val_loss\n1,~0.1\n2,0.5\n", "line 2: val_loss is '~0.1', which is not a number"),
        (b"step,val_loss\n1,0.5\n1.000,0.1\n", "line 3: step is '1.000'; write steps with no point"),
        (b"step,val_loss\n1 000,0.1\n", "line 2: step is '1 000'"),
        ("step,val_loss\n1\u202f000,0.1\n".encode(), "write steps with no point"),
        (b"step,val_loss\n1'000'000,0.1\n", "write steps with no point"),
        (b"step,val_loss\n99,0.5\n", "no row of a.csv has a save's step and a number"),
        (b"step,val_loss\n1,85%\n", "no row of a.csv has a save's step and a number"),
        (b"step,val_loss\n", "no row of a.csv has a save's step and a number"),
        (b"when,val_loss\n1,0.5\n", "no header row names a step or epoch column"),
        (b"caf\xe9\nstep,val_loss\n", "save it as UTF-8"),
        (b"step,val_loss,val_loss\n1,0.5,0.1\n", "line 2: two columns are called val_loss, and they differ"),
        (b"step,val_loss\n1,0.5\nstep;val_loss\n2;0.1\n", "line 4 has another separator than the header"),
        (b"step,val_loss\nstep_1,0.1\n2,0.5\n", "line 2: step is 'step_1'; write just its number"),
        (b"step,val_loss,acc\n1,0.\n2,0.5,0.9\n", "line 2 is cut short in a number"),
        (b'step,val_loss,note\n1,0.5,"hm\n2,0.1,\n3,0.4,ok"\n', "line 2 opens a quote that swallows"),
        (None, "No such file"),
    ],
)
def test_a_score_log_that_cannot_be_trusted_names_its_cause_and_stops_pruning(run, content, message):
    write_run(run, "1 2 3")
    if content:
        (run / "a.csv").write_bytes(content)
    (problem,) = tend(run, scores="a.csv", latest=1, metric="val_loss:min").problems
    assert message in problem.message and steps_in(run) == [1, 2, 3]


def test_a_log_by_epoch(run):
    for epoch in (0, 1, 2):
        save_file_at(run, epoch, name="epoch_{}.pt")
    (run / "results.csv").write_text("epoch,acc\n0,0.1\n1.000,0.9\n2,0.5\n")
    tend(run, scores="results.csv", metric="acc:max")
    assert index_of(run)["best"] == "epoch_1.pt"


def test_a_flag_that_a_watch_entry_overrides_draws_a_warning(run, tmp_path):
    (config := tmp_path / "ckptd.yaml").write_text(
        f"watch: [{{path: {run}, keep: {{latest: 2}}, settle: 60}}]"
    )
    write_run(run, "1 2 3")
    assert not cli("ls", "-c", config, run, "--keep-latest", 2, "--settle", "1m").err
    assert "sets keep.latest itself" in cli("ls", "-c", config, run, "--keep-latest", 10).err
