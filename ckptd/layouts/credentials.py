"""Spots passwords and access tokens in a file that is otherwise wanted, such as a model's config."""

import re

_SHAPE = re.compile(
    r"://[^/\s]{0,200}:[^/\s]{1,200}@|[?&](?i:token|key|sig|signature|x-amz-\w+)=|AccountKey=|PRIVATE KEY"
    r"|\b(hf_|ghp_)[A-Za-z\d]{30}|\b(sk-|github_pat_|glpat-|xox[bp]-|AKIA)[\w-]{16}|https://hooks\."
    r"|--[\w-]{0,20}(?i:password|passwd|secret|api[-_]key|(?:hf|hub|auth|access)[-_]token)[ =]+[^\s$<{-]"
)
_NAME = re.compile(
    r"secret|passw|passphrase|credential|authoriz|cookie|webhook|(?<![a-z])(pwd|dsn)$"
    r"|(?<![a-z])(api|access|account|private|auth|session|license|wandb|hf|hub|github)[_.-]?(key|token)s?$",
    re.IGNORECASE,
)
# These also name the columns of a dataset and the words of a vocabulary, so the value must look the part.
_LOOSE_NAME = re.compile(r"(key|token)s?$", re.IGNORECASE)
_RANDOM = re.compile(r"(?=.*\d)[A-Za-z\d+/=-]{16,}")
_STAND_IN = re.compile(r"|none|null|true|false|\?+|[-\d.]{1,6}|[<$~/{\[].*|[\w.]+[(\[].*", re.IGNORECASE)
# No loader reads these, and they often carry a secret under no name of its own.
_DOUBTFUL_NAME = re.compile(r"(?<![a-z])(pass|pat|auth)$|(?<![a-z])(argv|cmd|command|env|environ)\b", re.I)
_URL = re.compile(r"\w+://\S+")
_SETTING = re.compile(r"""\b([\w.-]{1,80})["']?[ \t]*[:=][ \t]*["']?([^\s"',}#]+)""")


def is_credential(name: str, value: str) -> bool:
    """Whether a setting is one, by its name or by the shape of its value."""
    if _SHAPE.search(value):
        return True
    if _STAND_IN.fullmatch(value):
        return False
    return bool(_NAME.search(name) or (_LOOSE_NAME.search(name) and _RANDOM.fullmatch(value)))


def may_be_secret(name: str, value: str) -> bool:
    """Whether a setting should not be published. This errs on the safe side where no loader minds."""
    return is_credential(name, value) or bool(
        value and (_DOUBTFUL_NAME.search(name) or _URL.fullmatch(value))
    )


def holds_a_credential(text: str) -> bool:
    """Whether JSON, YAML or other text of settings does."""
    return bool(_SHAPE.search(text)) or any(is_credential(*pair) for pair in _SETTING.findall(text))
