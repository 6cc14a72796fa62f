"""The errors that reach a user, each with the exit code that the command line gives it."""


class CkptdError(Exception):
    """Base of every error that ckptd raises on purpose."""

    exit_code = 1


class UsageError(CkptdError):
    """A wrong argument or setting, or a request that has more than one answer."""

    exit_code = 2


class NoCheckpoints(CkptdError):
    """Nothing has been saved yet, so starting from scratch loses nothing."""

    exit_code = 3


class Damaged(CkptdError):
    """Checkpoints exist, but none can serve the request."""

    exit_code = 4


class NoRoom(CkptdError):
    """The disk cannot hold what is needed."""

    exit_code = 5


class TryAgain(CkptdError):
    """The obstacle may pass: an I/O error, a permission, a save in progress."""

    exit_code = 75


class MirrorUnreachable(TryAgain):
    """The mirror does not answer, or refuses a request. What it holds is unknown."""
