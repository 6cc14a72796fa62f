"""The text of `--help` that is not a flag's own: the groups of commands, and the examples."""

import click

GROUPS = {
    "Look at runs": ("ls", "report", "why", "verify", "inspect", "diff"),
    "Verify and prune while training": ("run", "status", "doctor", "undelete"),
    "Resume training": ("exec", "resume", "restore", "repair"),
    "Mark saves": ("pin", "unpin", "reject", "accept", "score"),
    "After training": ("export", "retire"),
}
EXIT_CODES = (
    "Exit codes: 0 done, 1 unexpected error, 2 wrong usage or config, 3 no saves yet, 4 damage, "
    "5 not enough room, 75 try again later."
)


def examples(*lines: str) -> str:
    """Return the end of a help text. Click does not wrap a paragraph that starts with a backspace."""
    heading = "Examples:" if len(lines) > 1 else "Example:"
    return "\n".join(["\b", heading, *(f"  ckptd {line}" for line in lines)])


class GroupedCommands(click.Group):
    """Lists its commands by task."""

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for task, names in GROUPS.items():
            with formatter.section(task):
                formatter.write_dl(
                    [(name.ljust(width), self.commands[name].get_short_help_str(200)) for name in names]
                )
